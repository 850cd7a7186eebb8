//go:build linux

package image

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/moby/go-archive/compression"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// progressPeriod is the least time between two reports within a stage.
const progressPeriod = 200 * time.Millisecond

// Import brings in the images of an archive, all or none, as provider.ImageStore describes.
func (s *Store) Import(ctx context.Context, stream io.Reader, options provider.ImportOptions) (imported []provider.Image, err error) {
	if options.Name != "" {
		if _, err := registry.ParseName(options.Name); err != nil {
			return nil, err
		}
	}
	in := &installation{}
	ctx, end := s.begin(ctx, in)
	defer end()
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()
	archive, err := newSpool(s.path(tmpDir))
	if err != nil {
		return nil, markNoSpace(err)
	}
	defer archive.file.Close()
	if err := s.readArchive(ctx, in, archive, stream, options.Progress); err != nil {
		return nil, err
	}
	images, err := archive.images(ctx, options.Name, s.registries.Platforms)
	if err != nil {
		return nil, err
	}
	if err := s.installArchive(ctx, in, archive, images, options.Progress); err != nil {
		return nil, err
	}
	for _, img := range images {
		s.log.Info("imported an image", "image", img.name.String(), "id", idPrefix+img.ID)
	}
	s.reportChange()
	return s.describeImported(images), nil
}

// describeImported leaves out the names that the images had before.
func (s *Store) describeImported(images []archiveImage) (imported []provider.Image) {
	isOther := func(name string) bool {
		return !slices.ContainsFunc(images, func(img archiveImage) bool { return img.name.String() == name })
	}
	for _, img := range s.Images(nil) {
		img.RepoTags = slices.DeleteFunc(img.RepoTags, isOther)
		img.RepoDigests = slices.DeleteFunc(img.RepoDigests, isOther)
		if len(img.RepoTags)+len(img.RepoDigests) > 0 {
			imported = append(imported, img)
		}
	}
	return imported
}

func (s *Store) readArchive(ctx context.Context, in *installation, archive *spool, stream io.Reader, report func(provider.ImportProgress)) error {
	// The pipe lets the import end, and free its space, while the sender is silent.
	piped, sender := io.Pipe()
	defer piped.Close()
	defer context.AfterFunc(ctx, func() { sender.CloseWithError(ctx.Err()) })()
	go func() {
		_, err := io.Copy(sender, stream)
		sender.CloseWithError(err)
	}()

	admit := func(size int64) error {
		if size > min(s.maxSize, maxEntryBytes) {
			return registry.TooLarge("in the archive", s.maxSize)
		}
		s.addTaken(in, size)
		return nil
	}
	reserve := func(need Space) error { return s.makeSpace(ctx, in, need) }
	meter := startMeter(report, provider.ImportProgress{Stage: provider.ImportReading})
	plain, err := compression.DecompressStream(io.TeeReader(piped, meter))
	if err != nil {
		meter.stop(false)
		return explainRead(err)
	}
	err = archive.fill(plain, admit, reserve)
	meter.stop(err == nil)
	// A decompressor that reads ahead may be waiting for the sender.
	piped.Close()
	plain.Close()
	return err
}

func (s *Store) addTaken(in *installation, bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	in.taken.Bytes += bytes
}

// installArchive unpacks every layer before it puts any image in place, since
// layers that no image holds are removed after a failure or a crash.
func (s *Store) installArchive(ctx context.Context, in *installation, archive *spool, images []archiveImage, report func(provider.ImportProgress)) (err error) {
	var distinct []archiveImage
	var ids, layers []string
	for _, img := range images {
		if err := registry.CheckBlobSizes(img.Distinct, s.maxSize, "in the archive"); err != nil {
			return fmt.Errorf("image %q: %w", img.name, err)
		}
		if !slices.Contains(ids, img.ID) {
			distinct = append(distinct, img)
			ids = append(ids, img.ID)
			layers = append(layers, newStoredImage(img.Description).Layers...)
		}
	}
	s.mu.Lock()
	s.hold(layers, 1)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		s.hold(layers, -1)
		s.mu.Unlock()
		if err != nil {
			s.removeNameless(ids)
			_, _, removeErr := s.removeDiscarded(s.discardLooseLayers)
			s.warnOfLeftover(removeErr)
		}
	}()

	for _, img := range distinct {
		if err := s.unpackImage(ctx, in, archive, img, report); err != nil {
			return fmt.Errorf("image %q: %w", img.name, err)
		}
	}
	for _, img := range distinct {
		stored, err := s.publishAndPin(newStoredImage(img.Description))
		if err != nil {
			return fmt.Errorf("image %q: %w", img.name, markNoSpace(err))
		}
		defer s.unpin(stored)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.nameImported(images)
}

func (s *Store) unpackImage(ctx context.Context, in *installation, archive *spool, img archiveImage, report func(provider.ImportProgress)) error {
	progress := provider.ImportProgress{Stage: provider.ImportUnpacking, Image: img.name.String()}
	for _, b := range img.Distinct {
		progress.TotalBytes += b.Size
	}
	meter := startMeter(report, progress)
	in.source = meteredSource{archive, meter}
	err := s.ensureLayers(ctx, in, img.Distinct)
	meter.stop(err == nil)
	if err == nil {
		s.addTaken(in, -archive.release(img.Distinct))
	}
	return err
}

// publishAndPin returns the store's own copy of an image, whose layers the caller holds.
func (s *Store) publishAndPin(img *storedImage) (*storedImage, error) {
	for {
		s.mu.Lock()
		stored := s.images[img.id]
		if stored != nil {
			stored.pins++
			s.mu.Unlock()
			return stored, nil
		}
		s.mu.Unlock()
		// It may be collected before it is pinned, and is then published again.
		if err := s.publish(img); err != nil {
			return nil, err
		}
	}
}

// nameImported gives the images to every pod, and ends the pulls that wait for them.
func (s *Store) nameImported(images []archiveImage) error {
	err := s.commitCatalog(func(c catalog) {
		for _, img := range images {
			id := img.ID
			c.Imported[id] = true
			c.addPull(img.name, registry.Resolved{Image: id, Digest: img.Digests[0]}, []string{registry.Everyone})
			for _, digest := range img.Digests {
				c.Names[img.name.At(digest)] = registry.Resolved{Image: id, Digest: digest}
			}
		}
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for waiter := range s.importWaiters {
		if s.catalog.Imported[s.catalog.Names[waiter.name].Image] {
			waiter.cancel()
		}
	}
	return nil
}

// meter counts the bytes of one stage of an import, and reports them now and then.
type meter struct {
	mu       sync.Mutex
	report   func(provider.ImportProgress) // nil once stopped
	progress provider.ImportProgress
	reported time.Time
}

func startMeter(report func(provider.ImportProgress), progress provider.ImportProgress) *meter {
	if report != nil {
		report(progress)
	}
	return &meter{report: report, progress: progress, reported: time.Now()}
}

// Write counts the length of p.
func (m *meter) Write(p []byte) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.Bytes += int64(len(p))
	if m.report != nil && time.Since(m.reported) >= progressPeriod {
		m.report(m.progress)
		m.reported = time.Now()
	}
	return len(p), nil
}

// stop counts the layers that were here already, if the stage is complete.
func (m *meter) stop(complete bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.report != nil && complete {
		m.progress.Bytes = max(m.progress.Bytes, m.progress.TotalBytes)
		m.report(m.progress)
	}
	m.report = nil
}

// meteredSource counts what is read of its blobs.
type meteredSource struct {
	registry.Source
	meter *meter
}

func (m meteredSource) Open(ctx context.Context, d ggcrv1.Descriptor) (io.Reader, error) {
	body, err := m.Source.Open(ctx, d)
	return io.TeeReader(body, m.meter), err
}
