//go:build linux

package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// installation is one try to bring the layers of an image, or of an archive's images, to the disk.
type installation struct {
	source registry.Source
	// name and repository are the image's own, even where the source is a mirror. An import has neither.
	name, repository string
	// private says that the pull takes a pod's Secret.
	private, critical bool

	sizeBudget *registry.SizeBudget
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

func (in *installation) nameOf(b registry.Blob) blobName {
	return blobName{in.repository, b.Digest.String()}
}

func (in *installation) isImport() bool { return in.repository == "" }

func (in *installation) size() Space { return in.expected.atLeast(in.taken) }

// install fetches the layers that are missing and puts the image in place. After
// a failure, the layers that did arrive stay for the next try, unless the image is too large.
func (s *Store) install(ctx context.Context, in *installation, img *storedImage, blobs []registry.Blob) error {
	config := blobName{in.repository, img.id}
	if err := cmp.Or(registry.CheckBlobSizes(blobs, s.maxSize, "to download"), s.knownTooLarge(config)); err != nil {
		return err
	}
	ctx, end := s.begin(ctx, in)
	defer end()
	s.mu.Lock()
	s.hold(img.Layers, 1)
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
	if errors.Is(err, errNoSpace) || errors.Is(err, registry.ErrTooLarge) {
		s.giveUp(in, config, err)
	}
	return err
}

// begin lists an installation among those that share the disk. Another that needs its space may end the context.
func (s *Store) begin(ctx context.Context, in *installation) (_ context.Context, end func()) {
	ctx, in.cancel = context.WithCancelCause(ctx)
	in.measured = map[blobName]Space{}
	in.done = make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.installing[in] = true
	return ctx, func() {
		s.mu.Lock()
		delete(s.installing, in)
		s.mu.Unlock()
		close(in.done)
		in.cancel(nil)
	}
}

// ensureLayers brings one image's layers, which the caller holds.
func (s *Store) ensureLayers(ctx context.Context, in *installation, blobs []registry.Blob) error {
	in.sizeBudget = &registry.SizeBudget{Limit: s.maxSize}
	s.mu.Lock()
	var need Space
	for _, b := range blobs {
		// Hardly any layer is smaller unpacked than it is in the registry.
		if s.layers[b.DiffID] == nil && !s.downloads.Has(s.downloadKey(in, b)) {
			need = need.plus(s.layerNeeds[in.nameOf(b)].atLeast(Space{Bytes: b.Size}))
		}
	}
	// An import has taken the space of its archive already.
	in.expected = in.taken.plus(need)
	s.mu.Unlock()
	if need != (Space{}) {
		if err := s.makeSpace(ctx, in, need); err != nil {
			return err
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(registry.ParallelLayers)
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
	if errors.Is(why, registry.ErrTooLarge) {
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

// A layer's folder and metadata take about this much beside its files.
const overheadBytes, overheadInodes = 64 << 10, 8

func (s *Store) hasLayer(diffID string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.layers[diffID] != nil
}

// mayUse reports whether a layer is here, and may be given to the repository's images.
func (s *Store) mayUse(diffID, repository string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.layers[diffID] != nil && s.catalog.shares(diffID, repository)
}

// downloadKey lets anyone join a public download. A private one is of no use to
// other repositories, so they must not wait for it. An import waits for no registry.
func (s *Store) downloadKey(in *installation, b registry.Blob) string {
	if in.isImport() || in.private && !s.downloads.Has(b.DiffID) {
		return b.DiffID + " " + in.repository
	}
	return b.DiffID
}

func (s *Store) ensureLayer(ctx context.Context, in *installation, b registry.Blob) error {
	var counted atomic.Bool
	spend := func(bytes int64) error {
		counted.Store(true)
		return in.sizeBudget.Spend(bytes)
	}
	for !s.mayUse(b.DiffID, in.repository) {
		if err := ctx.Err(); err != nil {
			return err
		}
		_, joined, err := s.downloads.Do(ctx, s.downloadKey(in, b), func(ctx context.Context) (struct{}, error) {
			return struct{}{}, s.download(ctx, in, b, spend)
		})
		// Another pull's failure may be that of its registry or its image, so this one tries its own.
		if err != nil && (!joined || ctx.Err() != nil) {
			return fmt.Errorf("layer %s: %w", b.Digest, err)
		}
	}
	if counted.Load() {
		return nil
	}
	// Layers that are here already count too, or each try would get further.
	s.mu.Lock()
	defer s.mu.Unlock()
	return in.sizeBudget.Spend(s.layers[b.DiffID].Bytes)
}

func (s *Store) download(ctx context.Context, in *installation, b registry.Blob, spend func(int64) error) (err error) {
	select {
	case s.downloadSlots <- struct{}{}:
		defer func() { <-s.downloadSlots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	switch {
	case s.mayUse(b.DiffID, in.repository):
		return nil
	case s.hasLayer(b.DiffID):
		// Anyone can name a digest. The repository proves that it has the layer by sending it.
		err = registry.ReadLayer(ctx, in.source, b, s.maxSize, func(io.Reader) error { return nil })
	default:
		err = s.addLayer(ctx, in, b, spend)
	}
	if err != nil {
		return markNoSpace(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if in.private {
		s.catalog.share(b.DiffID, in.repository)
	} else {
		s.catalog.share(b.DiffID, registry.Everyone)
	}
	return nil
}

func (s *Store) addLayer(ctx context.Context, in *installation, b registry.Blob, spend func(int64) error) error {
	dir, err := s.stage()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	var l layer
	var unwritten Space
	reserve := func(need Space) error {
		unwritten = need
		if need.Inodes > 0 { // This is a new entry, not the rest of one.
			s.mu.Lock()
			in.taken = in.taken.plus(need)
			s.mu.Unlock()
		}
		return s.makeSpace(ctx, in, need)
	}
	tree := filepath.Join(dir, treeDir)
	err = registry.ReadLayer(ctx, in.source, b, s.maxSize, func(archive io.Reader) (err error) {
		if l.Implied, err = unpack(archive, tree, spend, reserve); err == nil {
			unwritten = Space{}
		}
		return err
	})
	used, walkErr := diskUsage(tree)
	s.mu.Lock()
	in.measured[in.nameOf(b)] = used.plus(unwritten).plus(Space{overheadBytes, overheadInodes}).atLeast(s.layerNeeds[in.nameOf(b)])
	s.mu.Unlock()
	if err := cmp.Or(err, walkErr); err != nil {
		return err
	}
	l.Bytes = used.Bytes
	if err := commitStaged(dir, &l); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.layers[b.DiffID] != nil {
		return nil
	}
	if err := os.Rename(dir, s.path(layersDir, b.DiffID)); err != nil {
		return err
	}
	s.layers[b.DiffID] = &l
	return nil
}

func diskUsage(tree string) (used Space, err error) {
	linked := map[uint64]bool{}
	err = filepath.Walk(tree, func(_ string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		if !linked[stat.Ino] {
			used = used.plus(Space{stat.Blocks * 512, 1})
		}
		if stat.Nlink > 1 {
			linked[stat.Ino] = true
		}
		return nil
	})
	return used, err
}
