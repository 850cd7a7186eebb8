//go:build linux

package image

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"

	"github.com/moby/go-archive/compression"
)

func (s *Store) hasLayer(diffID string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.layers[diffID] != nil
}

func (s *Store) ensureLayer(ctx context.Context, remote *repository, b blob, room *allowance) error {
	var counted atomic.Bool
	spend := func(bytes int64) error {
		counted.Store(true)
		return room.spend(bytes)
	}
	for !s.hasLayer(b.diffID) {
		_, joined, err := s.downloads.do(ctx, b.diffID, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, s.download(ctx, remote, b, spend)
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
	return room.spend(s.layers[b.diffID].Bytes)
}

func (s *Store) download(ctx context.Context, remote *repository, b blob, spend func(int64) error) error {
	select {
	case s.slots <- struct{}{}:
		defer func() { <-s.slots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if s.hasLayer(b.diffID) {
		return nil
	}
	dir, err := s.stage()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	tree := filepath.Join(dir, treeDir)
	var l layer
	if l.Implied, err = s.receive(ctx, remote, b, tree, spend); err != nil {
		return err
	}
	if l.Bytes, err = diskUsage(tree); err != nil {
		return err
	}
	if err := seal(dir, &l); err != nil {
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

// receive unpacks a blob as it arrives. It succeeds only if both of its digests are right.
func (s *Store) receive(ctx context.Context, remote *repository, b blob, tree string, spend func(int64) error) (implied []string, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := remote.open(ctx, b.Descriptor)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	plain, err := compression.DecompressStream(body)
	if err != nil {
		return nil, err
	}
	defer func() {
		cancel() // a decompressor that reads ahead may be waiting for the network
		plain.Close()
	}()

	sum := sha256.New()
	// What is no entry takes no disk, but must not inflate without end either.
	archive := io.TeeReader(contextReader{ctx, plain}, io.MultiWriter(sum, &allowance{limit: s.maxSize}))
	if implied, err = unpack(archive, tree, spend); err != nil {
		return nil, err
	}
	// The digests cover what follows the last entry too, and the blob's is checked at its end.
	for _, rest := range []io.Reader{archive, body} {
		if _, err := io.Copy(io.Discard, rest); err != nil {
			return nil, err
		}
	}
	if got := hex.EncodeToString(sum.Sum(nil)); got != b.diffID {
		return nil, fmt.Errorf("its content has the diff ID sha256:%s, but the image says sha256:%s", got, b.diffID)
	}
	return implied, nil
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

func diskUsage(tree string) (bytes int64, err error) {
	linked := map[uint64]bool{}
	err = filepath.Walk(tree, func(_ string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		if !linked[stat.Ino] {
			bytes += stat.Blocks * 512
		}
		if stat.Nlink > 1 {
			linked[stat.Ino] = true
		}
		return nil
	})
	return bytes, err
}
