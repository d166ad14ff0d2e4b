"""The PyTorch front end. Importing it imports torch."""

from graphkiln.frontends.torch.programs import import_program
