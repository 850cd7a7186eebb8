package tools

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

type cache struct {
	dir, modules string
	progress     io.Writer
}

// ensure returns the folder of a complete install. An install fills a scratch
// folder that is renamed at the end, so an interrupted one never looks complete.
func (c cache) ensure(ctx context.Context, name string, install func(ctx context.Context, dir string) error) (string, error) {
	dir := filepath.Join(c.dir, name)
	if exists(dir) {
		return dir, nil
	}
	lock, err := c.lock(ctx, name)
	if err != nil {
		return "", fmt.Errorf("locking %s: %w", dir, err)
	}
	defer lock.Close()
	if exists(dir) {
		return dir, nil
	}

	// An installer whose parent was killed may still be writing: never reuse its folder.
	partial := filepath.Join(c.dir, "partial", name)
	_ = os.RemoveAll(partial)
	defer os.RemoveAll(partial)
	if err := os.MkdirAll(partial, 0o755); err != nil {
		return "", err
	}
	scratch, err := os.MkdirTemp(partial, "")
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(scratch, name)
	if err := install(ctx, prefix); err != nil {
		return "", fmt.Errorf("installing %s: %w", name, err)
	}
	return dir, os.Rename(prefix, dir)
}

func (c cache) lock(ctx context.Context, name string) (*flock.Flock, error) {
	if err := os.MkdirAll(c.dir, 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(c.dir, name+".lock"))
	if locked, err := lock.TryLock(); locked || err != nil {
		return lock, err
	}
	fmt.Fprintf(c.progress, "Waiting for another process to install %s.\n", name)
	_, err := lock.TryLockContext(ctx, time.Second)
	return lock, err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
