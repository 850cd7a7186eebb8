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
	changed := false
	for more := true; more && freed < bytes && err == nil; {
		if err = ctx.Err(); err == nil {
			var size int64
			size, more, err = s.collectNext()
			freed, changed = freed+size, changed || more
		}
	}
	if changed {
		s.catalogChanged()
	}
	return freed, err
}

func (s *Store) collectNext() (freed int64, removed bool, err error) {
	return s.removeDiscarded(s.discardNext)
}

// removeDiscarded calls discard with mu held, and deletes its trash with no lock held.
func (s *Store) removeDiscarded(discard func() (trash []string, size int64, err error)) (freed int64, removed bool, err error) {
	s.mu.Lock()
	trash, freed, err := discard()
	if len(trash) > 0 {
		s.deletions.Add(1)
		defer s.deletions.Add(-1)
	}
	s.mu.Unlock()
	for _, dir := range trash {
		err = errors.Join(err, os.RemoveAll(dir))
	}
	return freed, len(trash) > 0, err
}

// discardNext discards what damage or failed pulls left, or else one image. The caller holds mu.
func (s *Store) discardNext() (trash []string, size int64, err error) {
	if s.orphans == 0 && len(s.damaged) > 0 {
		trash, s.damaged = s.damaged, nil
		return trash, 0, nil
	}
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
		delete(s.catalog.Layers, id)
		trash, size = append(trash, dir), size+l.Bytes
	}
	return trash, size, nil
}
