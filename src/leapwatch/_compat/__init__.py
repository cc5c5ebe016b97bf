"""One file for each library whose private names or version differences we depend on."""
