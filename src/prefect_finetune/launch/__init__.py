"""Starting the engine on this machine, and the other processes that must not outlive their parent."""
