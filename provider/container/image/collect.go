//go:build linux

package image

import (
	"context"
	"errors"
	"os"
)

// Collect removes unused images, least recently used first, until it has freed
// that many bytes or none is left.
func (s *Store) Collect(ctx context.Context, bytes int64) (freed int64, err error) {
	removed := false
	for freed < bytes && err == nil {
		if err = ctx.Err(); err != nil {
			break
		}
		var trash []string
		var size int64
		if trash, size, err = s.discardNext(); len(trash) == 0 {
			break
		}
		for _, dir := range trash {
			err = errors.Join(err, os.RemoveAll(dir))
		}
		freed, removed = freed+size, true
	}
	if removed {
		s.catalogChanged()
	}
	return freed, err
}

// discardNext discards the layers that failed pulls left, or else one image.
func (s *Store) discardNext() (trash []string, size int64, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if trash, size, err = s.discardLooseLayers(); len(trash) > 0 || err != nil {
		return trash, size, err
	}
	var oldest *storedImage
	for _, img := range s.images {
		if img.pins == 0 && (oldest == nil || img.used.Before(oldest.used)) {
			oldest = img
		}
	}
	if oldest == nil {
		return nil, 0, nil
	}
	dir, err := s.discard(s.path(imagesDir, oldest.id))
	if err != nil {
		return nil, 0, err
	}
	delete(s.images, oldest.id)
	s.catalog.keepOnly(s.images)
	s.hold(oldest.Layers, -1)
	trash, size, err = s.discardLooseLayers()
	s.log.Info("Removing an unused image", "id", "sha256:"+oldest.id, "bytes", size)
	return append(trash, dir), size, err
}

// discardLooseLayers discards the layers that no image or pull needs. The caller holds mu.
func (s *Store) discardLooseLayers() (trash []string, size int64, err error) {
	for id, l := range s.layers {
		if s.holds[id] > 0 {
			continue
		}
		dir, err := s.discard(s.path(layersDir, id))
		if err != nil {
			return trash, size, err
		}
		delete(s.layers, id)
		trash, size = append(trash, dir), size+l.Bytes
	}
	return trash, size, nil
}
