package images

import (
	"context"
	"io"
	"slices"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// maxNames bounds a record. A name that is forgotten costs one request to the registry.
const maxNames = 400

// store is the cache as a registry.Store. A pin is a use, and lasts for handOverTime.
type store struct{ cache *Cache }

func (s store) LookUp(name string) (registry.Resolved, bool) {
	c := s.cache
	var to registry.Resolved
	var used time.Time
	c.mu.Lock()
	// After a crash two records may have a tag that has moved.
	for id, e := range c.images {
		if e.record != nil && e.record.Names[name] != "" && e.used.After(used) {
			to = registry.Resolved{Image: id, Digest: e.record.Names[name]}
			used = e.used
		}
	}
	c.mu.Unlock()
	if to.Image == "" || !c.verify(to.Image) {
		return registry.Resolved{}, false
	}
	return to, true
}

func (s store) PinPresent(name registry.Name, allowed func(registry.Grants) bool) (registry.Resolved, bool) {
	to, _ := s.LookUp(name.String())
	c := s.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.images[to.Image]
	if e == nil || e.record == nil || !allowed(e.record.Grants[name.Repository()]) {
		return to, false
	}
	e.used = time.Now()
	return to, true
}

func (s store) Install(ctx context.Context, download registry.Download) error {
	c := s.cache
	id := download.Image.ID
	for {
		if present, sent := c.find(download); sent {
			return nil
		} else if present {
			return c.confirm(ctx, download)
		}
		_, joined, err := c.builds.Do(ctx, id, func(ctx context.Context) (struct{}, error) {
			if present, _ := c.find(download); present {
				return struct{}{}, nil
			}
			return struct{}{}, c.build(ctx, download)
		})
		// Another pull's failure may be that of its registry, so this one tries its own.
		if err != nil && (!joined || ctx.Err() != nil) {
			return err
		}
	}
}

// find reports whether an image is here, and whether the download's repository is known to have its layers.
func (c *Cache) find(download registry.Download) (present, sent bool) {
	r := c.use(download.Image.ID)
	if r == nil || !c.verify(download.Image.ID) {
		return false, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return true, r.Senders.Allow(download.Name.Repository())
}

// confirm has a repository send the layers of a private image that came from another, since anyone can name a digest.
func (c *Cache) confirm(ctx context.Context, download registry.Download) error {
	release, err := c.takeSlot(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := readLayers(ctx, download.Source, download.Image.Distinct, c.options.Registry.SizeLimit(), func(io.Reader) error { return nil }); err != nil {
		return err
	}
	if r := c.use(download.Image.ID); r != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		r.Senders, _ = r.Senders.With(senderOf(download))
	}
	return nil
}

func senderOf(download registry.Download) []string {
	if download.Private {
		return []string{download.Name.Repository()}
	}
	return []string{registry.Everyone}
}

func (s store) PinPulled(name registry.Name, to registry.Resolved, proofs []string) (int64, bool) {
	c := s.cache
	r := c.use(to.Image)
	if r == nil {
		return 0, false
	}
	c.mu.Lock()
	var changed []string
	if len(r.Names) > maxNames {
		clear(r.Names)
		clear(r.Grants)
	}
	for _, key := range []string{name.String(), name.At(to.Digest)} {
		for id, other := range c.images {
			if other.record != nil && other.record != r && other.record.Names[key] != "" {
				delete(other.record.Names, key)
				changed = append(changed, id)
			}
		}
		if r.Names[key] != to.Digest {
			r.Names[key] = to.Digest
			changed = append(changed, to.Image)
		}
	}
	if grants, granted := r.Grants[name.Repository()].With(proofs); granted {
		r.Grants[name.Repository()] = grants
		changed = append(changed, to.Image)
	}
	c.mu.Unlock()

	for _, id := range slices.Compact(changed) {
		c.save(id)
	}
	if len(changed) > 0 {
		c.reportChange()
	}
	return r.DownloadSize, true
}
