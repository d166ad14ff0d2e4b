"""Classical machine learning: decision trees and support vector machines."""
