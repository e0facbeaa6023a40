"""Reports and selections of V1 data effects. They read a tree and run nothing."""
