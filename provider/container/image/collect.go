//go:build linux

package image

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
)

// Collect removes unused images, least recently used first, until it has freed
// that many bytes or none is left.
func (s *Store) Collect(ctx context.Context, bytes int64) (freed int64, err error) {
	changed, needed := false, s.neededNames()
	for freed < bytes && err == nil && ctx.Err() == nil {
		var size int64
		var removed bool
		if size, removed, err = s.collectNext(needed); !removed {
			break
		}
		freed += size
		changed = true
	}
	if changed {
		s.catalogChanged()
	}
	return freed, cmp.Or(err, ctx.Err())
}

// neededNames spells the names of the pods' images as the catalog does.
func (s *Store) neededNames() sets.Set[string] {
	names := sets.New[string]()
	if s.needed == nil {
		return names
	}
	for _, text := range s.needed() {
		if name, err := parseName(text); err == nil {
			names.Insert(name.String())
		}
	}
	return names
}

// unusedImages lists those that are neither pinned nor needed. The caller holds mu.
func (s *Store) unusedImages(needed sets.Set[string]) []*storedImage {
	unused := maps.Clone(s.images)
	for name := range needed {
		delete(unused, s.catalog.Names[name].Image)
	}
	return slices.DeleteFunc(slices.Collect(maps.Values(unused)), func(img *storedImage) bool { return img.pins > 0 })
}

func (s *Store) collectNext(needed sets.Set[string]) (freed int64, removed bool, err error) {
	return s.removeDiscarded(func() ([]string, int64, error) { return s.discardNext(needed) })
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
func (s *Store) discardNext(needed sets.Set[string]) (trash []string, size int64, err error) {
	if s.orphans == 0 && len(s.damaged) > 0 {
		trash, s.damaged = s.damaged, nil
		return trash, 0, nil
	}
	if trash, size, err = s.discardLooseLayers(); len(trash) > 0 || err != nil {
		return trash, size, err
	}
	unused := s.unusedImages(needed)
	if len(unused) == 0 {
		return nil, 0, nil
	}
	oldest := slices.MinFunc(unused, func(a, b *storedImage) int { return a.used.Compare(b.used) })
	dir, err := s.discard(s.path(imagesDir, oldest.id))
	if err != nil {
		return nil, 0, err
	}
	delete(s.images, oldest.id)
	s.catalog.keepOnly(s.images)
	s.hold(oldest.Layers, -1)
	trash, size, err = s.discardLooseLayers()
	s.log.Info("removing an unused image", "id", "sha256:"+oldest.id, "bytes", size)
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
		trash = append(trash, dir)
		size += l.Bytes
	}
	return trash, size, nil
}
