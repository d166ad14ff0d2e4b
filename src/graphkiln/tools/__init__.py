"""What the commands do, apart from reading arguments and printing."""
