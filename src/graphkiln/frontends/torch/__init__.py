"""The PyTorch front end. Importing it imports torch."""
