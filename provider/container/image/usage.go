//go:build linux

package image

// Usage returns the store's folder, and the disk space that its layers take.
func (s *Store) Usage() (dir string, bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.layers {
		bytes += l.Bytes
	}
	return s.dir, bytes
}
