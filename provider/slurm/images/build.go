package images

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	// abandonedAfter is when a draft that nobody writes to is taken for one that a crash has left.
	abandonedAfter = time.Hour
	// maxLayers counts repeated layers too, each of which is downloaded again.
	maxLayers  = 4 * registry.MaxLayers
	maxMisfits = 1024
)

// origin has the repository, since what one serves for an image says nothing of another.
type origin struct{ repository, id string }

// misfit is what a pull has learnt of an image that was too large.
type misfit struct {
	// need is the least that its file takes.
	need int64
	// err is set if no amount of space would do.
	err error
}

func (c *Cache) takeSlot(ctx context.Context) (release func(), err error) {
	select {
	case c.slots <- struct{}{}:
		return func() { <-c.slots }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// build downloads an image into the cache.
func (c *Cache) build(ctx context.Context, download registry.Download) error {
	from := origin{download.Name.Repository(), download.Image.ID}
	c.mu.Lock()
	known := c.misfits[from]
	c.mu.Unlock()
	if known.err != nil {
		return known.err
	}
	if len(download.Image.Layers) > maxLayers {
		return fmt.Errorf("the image lists more than %d layers", maxLayers)
	}
	if err := registry.CheckBlobSizes(download.Image.Layers, c.options.Registry.SizeLimit(), "to download"); err != nil {
		return err
	}
	release, err := c.takeSlot(ctx)
	if err != nil {
		return err
	}
	defer release()
	defer c.reportChange()
	if err := c.scan(abandonedAfter); err != nil {
		return err
	}
	if present, _ := c.find(download); present { // Another agent has pulled it.
		return nil
	}
	// No image is removed for one that will not fit.
	if err := c.checkFit(max(known.need, leastSize(download.Image.Layers))); err != nil {
		return err
	}

	d := &draft{ctx: ctx, cache: c}
	err = d.build(download)
	switch {
	case errors.Is(err, registry.ErrNoSpace):
		c.remember(from, misfit{need: d.wanted})
		return d.noSpace
	case errors.Is(err, registry.ErrTooLarge), errors.Is(err, errTooManyFiles):
		c.remember(from, misfit{err: err})
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w in VKUBELET_SLURM_SHARED_DIR, whose disk or quota is full: %w", registry.ErrNoSpace, err)
	}
	return err
}

// leastSize is a low estimate of an image's file, which is compressed less well than most layers.
func leastSize(layers []registry.Blob) (size int64) {
	for _, layer := range layers {
		if kind := string(layer.MediaType); strings.HasSuffix(kind, "gzip") || strings.HasSuffix(kind, "zstd") {
			size += max(layer.Size, 0) / 4 * 3
		}
	}
	return size
}

func (c *Cache) remember(from origin, what misfit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.misfits) >= maxMisfits {
		clear(c.misfits)
	}
	c.misfits[from] = what
}

// draft is an image's file while it is written. It takes its space in the cache as it grows.
type draft struct {
	*os.File
	ctx   context.Context
	cache *Cache

	reserved int64
	// wanted is the size that the last write asked for, and noSpace is why it was refused.
	wanted  int64
	noSpace error
}

func (d *draft) Write(p []byte) (int, error) {
	d.wanted = d.reserved + int64(len(p))
	if d.noSpace = d.cache.reserve(d.ctx, d.reserved, int64(len(p))); d.noSpace != nil {
		return 0, d.noSpace
	}
	d.reserved = d.wanted
	return d.File.Write(p)
}

func (d *draft) build(download registry.Download) (err error) {
	c := d.cache
	err = c.node.InImages(func(folder *os.Root) (err error) {
		d.File, err = folder.OpenFile(draftPrefix+"pull-"+rand.Text(), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
		return err
	})
	if err != nil {
		return err
	}
	defer func() {
		d.Close()
		c.remove(d.Name())
		c.mu.Lock()
		defer c.mu.Unlock()
		c.reserved -= d.reserved
	}()
	found, err := convert(d.ctx, download, c.options.Registry.SizeLimit(), d)
	if err != nil {
		return err
	}
	// NFS may report a full quota only now.
	if err := errors.Join(d.Sync(), d.Close()); err != nil {
		return err
	}
	return d.publish(download.Image.ID, &record{
		Config: download.Image.Config, Accounts: found, DownloadSize: download.Image.Size,
		Names: map[string]string{}, Grants: map[string]registry.Grants{}, Senders: senderOf(download),
	})
}

// publish keeps a whole file that is there already: on NFS, replacing it would break the jobs that have it open.
func (d *draft) publish(id string, r *record) error {
	c := d.cache
	c.disk.Lock()
	defer c.disk.Unlock()
	err := c.node.InImages(func(folder *os.Root) error {
		err := folder.Link(filepath.Base(d.Name()), id+fileSuffix)
		if !errors.Is(err, fs.ErrExist) {
			return err
		}
		if c.damage(id) != nil {
			return folder.Rename(filepath.Base(d.Name()), id+fileSuffix)
		}
		return nil
	})
	if err != nil {
		return err
	}
	// A file that fails this would be pulled again without end.
	if err := c.damage(id); err != nil {
		return fmt.Errorf("reading back %s: %w", c.filePath(id), err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.images[id] = &entry{record: r, size: d.reserved, used: time.Now()}
	c.reserved -= d.reserved
	d.reserved = 0
	return nil
}
