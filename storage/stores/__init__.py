"""Object stores behind the `FileSystem` interface. Each module imports its maker's client, which is an extra."""
