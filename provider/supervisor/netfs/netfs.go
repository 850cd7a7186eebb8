// Package netfs makes another host's changes to a shared file system show on this one. A client
// of NFS or the like goes by the names and sizes that it remembers, for up to a minute.
package netfs

import "os"

// Revalidate is Refresh for a path, which need not exist.
func Revalidate(path string) {
	if file, err := os.Open(path); err == nil {
		Refresh(file)
		_ = file.Close()
	}
}
