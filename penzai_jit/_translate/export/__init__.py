"""From a torch module to forwards. All of this needs torch, and runs only once."""
