package images

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// neededFiles returns base names, since the shared folder may be reached by several paths.
func (c *Cache) neededFiles() sets.Set[string] {
	needed := sets.New[string]()
	for _, path := range c.options.InUse() {
		needed.Insert(filepath.Base(path))
	}
	return needed
}

// checkFit fails unless a file of this size would fit once every unused image was removed.
func (c *Cache) checkFit(size int64) error {
	needed := c.neededFiles()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.shortage(needed, 0, size)
}

// shortage is checkFit for a draft that has reserved own already. The caller holds mu.
func (c *Cache) shortage(needed sets.Set[string], own, size int64) error {
	held := c.reserved - own
	for id, e := range c.images {
		if needed.Has(id + fileSuffix) {
			held += e.size
		}
	}
	if size <= c.options.MaxSize-held {
		return nil
	}
	mebibytes := func(bytes int64) float64 { return float64(bytes) / (1 << 20) }
	return fmt.Errorf("%w in the cache: it needs %.1fMi or more, VKUBELET_SLURM_IMAGE_CACHE_SIZE is %.1fMi, and other pods' images take %.1fMi",
		registry.ErrNoSpace, mebibytes(size), mebibytes(c.options.MaxSize), mebibytes(held))
}

// reserve takes more space for a draft that has own. It removes unused images, least recently used first.
func (c *Cache) reserve(ctx context.Context, own, more int64) error {
	for !c.tryReserve(more) {
		wait, err := c.evict(own, more)
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(wait):
		}
	}
	return nil
}

func (c *Cache) tryReserve(more int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if more > c.free() {
		return false
	}
	c.reserved += more
	return true
}

// free is called with mu held.
func (c *Cache) free() int64 {
	free := c.options.MaxSize - c.reserved
	for _, e := range c.images {
		free -= e.size
	}
	return free
}

// evict removes one image, or says how long it is until one may be removed.
func (c *Cache) evict(own, more int64) (wait time.Duration, err error) {
	// A file that Get returned long enough before this moment is among the needed, or not needed.
	asked := time.Now()
	needed := c.neededFiles()
	c.disk.Lock()
	defer c.disk.Unlock()
	id, wait, err := c.takeOldest(needed, asked, own, more)
	if id != "" {
		c.log.Info("removing the least recently used image", "path", c.filePath(id))
		c.remove(c.filePath(id))
		c.remove(c.recordPath(id))
	}
	return wait, err
}

func (c *Cache) takeOldest(needed sets.Set[string], asked time.Time, own, more int64) (oldest string, wait time.Duration, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.shortage(needed, own, own+more); err != nil || more <= c.free() {
		return "", 0, err
	}
	// There is no shortage, so some image is not needed.
	for id, e := range c.images {
		if !needed.Has(id+fileSuffix) && (oldest == "" || e.used.Before(c.images[oldest].used)) {
			oldest = id
		}
	}
	if wait := c.images[oldest].used.Add(c.handOverTime).Sub(asked); wait > 0 {
		return "", wait, nil
	}
	delete(c.images, oldest)
	return oldest, 0, nil
}
