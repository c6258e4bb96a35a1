"""The sandbox: grants become a bubblewrap command line, and the kernel enforces them."""
