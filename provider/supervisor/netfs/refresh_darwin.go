package netfs

import "os"

// Refresh has nothing to add here to what opening the file did.
func Refresh(*os.File) {}
