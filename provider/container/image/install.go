//go:build linux

package image

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
)

// installation is one try to bring an image's layers to the disk.
type installation struct {
	remote *repository
	// name and repository are the image's own, even where remote is a mirror.
	name, repository string
	// private says that the pull takes a pod's Secret.
	private, critical bool

	sizeBudget *sizeBudget
	cancel     context.CancelCauseFunc
	// done is closed once the try has ended and cleaned up.
	done chan struct{}

	// The store's mu guards the rest. expected is the estimate from before the first download.
	expected, taken Space
	// measured is the least that each downloaded layer needs, whole or not.
	measured map[blobName]Space
	// givingUp says that the try has run out of space, and is about to free what it took.
	givingUp bool
}

// blobName has the repository, since what one serves for a digest says nothing of another.
type blobName struct{ repository, digest string }

func (in *installation) nameOf(b blob) blobName { return blobName{in.repository, b.Digest.String()} }

func (in *installation) size() Space { return in.expected.atLeast(in.taken) }

// install fetches the layers that are missing and puts the image in place. After
// a failure, the layers that did arrive stay for the next try, unless the image is too large.
func (s *Store) install(ctx context.Context, in *installation, img *storedImage, blobs []blob) error {
	config := blobName{in.repository, img.id}
	if err := cmp.Or(checkPulledSize(blobs, s.maxSize), s.knownTooLarge(config)); err != nil {
		return err
	}
	ctx, in.cancel = context.WithCancelCause(ctx)
	defer in.cancel(nil)
	in.sizeBudget = &sizeBudget{limit: s.maxSize}
	in.measured = map[blobName]Space{}
	in.done = make(chan struct{})
	defer close(in.done)

	s.mu.Lock()
	s.hold(img.Layers, 1)
	s.installing[in] = true
	for _, b := range blobs {
		// Hardly any layer is smaller unpacked than it is in the registry.
		if s.layers[b.diffID] == nil && !s.downloads.has(s.downloadKey(in, b)) {
			in.expected = in.expected.plus(s.layerNeeds[in.nameOf(b)].atLeast(Space{Bytes: b.Size}))
		}
	}
	s.mu.Unlock()

	err := s.ensureLayers(ctx, in, blobs)
	if cause := context.Cause(ctx); err != nil && cause != nil {
		err = cause
	}
	if err == nil {
		err = s.publish(img)
	}

	s.mu.Lock()
	s.hold(img.Layers, -1)
	s.mu.Unlock()
	if errors.Is(err, errNoSpace) || errors.Is(err, errTooLarge) {
		s.giveUp(in, config, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.installing, in)
	return err
}

func (s *Store) ensureLayers(ctx context.Context, in *installation, blobs []blob) error {
	if in.expected != (Space{}) {
		if err := s.makeSpace(ctx, in, in.expected); err != nil {
			return err
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLayers)
	for _, b := range blobs {
		group.Go(func() error { return s.ensureLayer(ctx, in, b) })
	}
	return group.Wait()
}

// giveUp removes the layers of an image that does not fit, and notes their
// sizes so that the next try need not download them to find that out.
func (s *Store) giveUp(in *installation, config blobName, why error) {
	s.mu.Lock()
	if len(s.layerNeeds)+len(s.oversized) > maxRememberedSizes {
		clear(s.layerNeeds)
		clear(s.oversized)
	}
	if errors.Is(why, errTooLarge) {
		s.oversized[config] = why
	}
	maps.Copy(s.layerNeeds, in.measured)
	s.mu.Unlock()
	if _, _, err := s.removeDiscarded(s.discardLooseLayers); err != nil {
		s.log.Warn("cannot remove the layers of an image that does not fit", "error", err)
	}
}

func (s *Store) knownTooLarge(config blobName) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.oversized[config]
}

// publish puts in place an image whose layers are all here.
func (s *Store) publish(img *storedImage) error {
	dir, err := s.stage()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := restoreParents(filepath.Join(dir, treeDir), s.trees(img)); err != nil {
		return err
	}
	if err := commitStaged(dir, img); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.images[img.id] != nil {
		return nil
	}
	if err := os.Rename(dir, s.path(imagesDir, img.id)); err != nil {
		return err
	}
	img.used = time.Now()
	s.images[img.id] = img
	s.hold(img.Layers, 1)
	return nil
}
