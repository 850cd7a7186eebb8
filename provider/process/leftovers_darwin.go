package process

// removeIPC does nothing, as macOS lists System V objects only through a private interface.
func removeIPC(uint32, func(ipcObject) bool) error { return nil }
