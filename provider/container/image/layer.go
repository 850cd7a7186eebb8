//go:build linux

package image

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"

	"github.com/moby/go-archive/compression"
)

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
// other repositories, so they must not wait for it.
func (s *Store) downloadKey(in *installation, b blob) string {
	if in.private && !s.downloads.has(b.diffID) {
		return b.diffID + " " + in.repository
	}
	return b.diffID
}

func (s *Store) ensureLayer(ctx context.Context, in *installation, b blob) error {
	var counted atomic.Bool
	spend := func(bytes int64) error {
		counted.Store(true)
		return in.sizeBudget.spend(bytes)
	}
	for !s.mayUse(b.diffID, in.repository) {
		if err := ctx.Err(); err != nil {
			return err
		}
		_, joined, err := s.downloads.do(ctx, s.downloadKey(in, b), func(ctx context.Context) (struct{}, error) {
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
	return in.sizeBudget.spend(s.layers[b.diffID].Bytes)
}

func (s *Store) download(ctx context.Context, in *installation, b blob, spend func(int64) error) (err error) {
	select {
	case s.downloadSlots <- struct{}{}:
		defer func() { <-s.downloadSlots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	switch {
	case s.mayUse(b.diffID, in.repository):
		return nil
	case s.hasLayer(b.diffID):
		// Anyone can name a digest. The repository proves that it has the layer by sending it.
		err = s.receive(ctx, in.remote, b, func(io.Reader) error { return nil })
	default:
		err = s.addLayer(ctx, in, b, spend)
	}
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", errNoSpace, err)
	} else if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if in.private {
		s.catalog.share(b.diffID, in.repository)
	} else {
		s.catalog.share(b.diffID, everyone)
	}
	return nil
}

func (s *Store) addLayer(ctx context.Context, in *installation, b blob, spend func(int64) error) error {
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
	err = s.receive(ctx, in.remote, b, func(archive io.Reader) (err error) {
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
	if s.layers[b.diffID] != nil {
		return nil
	}
	if err := os.Rename(dir, s.path(layersDir, b.diffID)); err != nil {
		return err
	}
	s.layers[b.diffID] = &l
	return nil
}

// receive hands a blob's archive to use as it arrives. It succeeds only if both of its digests are right.
func (s *Store) receive(ctx context.Context, remote *repository, b blob, use func(archive io.Reader) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := remote.open(ctx, b.Descriptor)
	if err != nil {
		return err
	}
	plain, err := compression.DecompressStream(body)
	if err != nil {
		return err
	}
	defer func() {
		cancel() // a decompressor that reads ahead may be waiting for the network
		plain.Close()
	}()

	sum := sha256.New()
	// Padding between entries takes no disk, but it too must not decompress without end.
	archive := io.TeeReader(contextReader{ctx, plain}, io.MultiWriter(sum, &sizeBudget{limit: s.maxSize}))
	if err := use(archive); err != nil {
		return err
	}
	// The digests cover what follows the last entry too, and the blob's is checked at its end.
	for _, rest := range []io.Reader{archive, body} {
		if _, err := io.Copy(io.Discard, rest); err != nil {
			return err
		}
	}
	if got := hex.EncodeToString(sum.Sum(nil)); got != b.diffID {
		return fmt.Errorf("its content has the diff ID sha256:%s, but the image says sha256:%s", got, b.diffID)
	}
	return nil
}

// contextReader ends with its context, even while a few buffered bytes inflate into many.
type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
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
