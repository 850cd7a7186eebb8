package images

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/renameio/v2"

	"github.com/vkubelet/vkubelet/provider/slurm/images/squashfs"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// An image's two files are named by its ID. Each is first written under a name that starts with a dot.
const fileSuffix, recordSuffix, draftPrefix = ".sqfs", ".json", "."

// record is what is known of an image besides its file. Only Names, Grants and Senders change, under the cache's mu.
type record struct {
	Config   ggcrv1.Config `json:"config"`
	Accounts accounts      `json:"accounts"`
	// DownloadSize is registry.Description.Size.
	DownloadSize int64 `json:"downloadSize"`

	// Names gives the digest that each repository:tag and repository@digest led to.
	Names map[string]string `json:"names"`
	// Grants is keyed by repository.
	Grants map[string]registry.Grants `json:"grants"`
	// Senders are the repositories that have sent the layers, or everyone if that took no pod's Secret.
	Senders registry.Grants `json:"senders"`
}

func (c *Cache) filePath(id string) string   { return filepath.Join(c.node.Images(), id+fileSuffix) }
func (c *Cache) recordPath(id string) string { return filepath.Join(c.node.Images(), id+recordSuffix) }

// scan takes in what another agent or a purge has done to the folder, and removes the drafts that have been idle for so long.
func (c *Cache) scan(idle time.Duration) error {
	c.disk.Lock()
	defer c.disk.Unlock()
	return c.node.InImages(func(folder *os.Root) error { return c.scanFolder(folder, idle) })
}

func (c *Cache) scanFolder(folder *os.Root, idle time.Duration) error {
	files, err := fs.ReadDir(folder.FS(), ".")
	if err != nil {
		return err
	}
	found := map[string]*entry{}
	for _, file := range files {
		name := file.Name()
		info, err := file.Info()
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		switch id := strings.TrimSuffix(name, filepath.Ext(name)); {
		case strings.HasPrefix(name, ".nfs"): // NFS keeps a removed file under such a name while it is open.
		case strings.HasPrefix(name, draftPrefix):
			if idle == 0 || time.Since(info.ModTime()) > idle {
				c.remove(filepath.Join(folder.Name(), name))
			}
		case name == id+fileSuffix:
			found[id] = c.load(folder, id, info)
		case name == id+recordSuffix:
			if _, err := folder.Stat(id + fileSuffix); errors.Is(err, fs.ErrNotExist) {
				c.remove(c.recordPath(id))
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.images = found
	return nil
}

// load prefers what is in memory, which has more grants and may be newer. The caller holds disk.
func (c *Cache) load(folder *os.Root, id string, file fs.FileInfo) *entry {
	c.mu.Lock()
	known := c.images[id]
	c.mu.Unlock()
	if known != nil && known.record != nil {
		return known
	}
	e := &entry{size: file.Size(), used: file.ModTime()}
	var r record
	info, statErr := folder.Stat(id + recordSuffix)
	data, readErr := folder.ReadFile(id + recordSuffix)
	if errors.Join(statErr, readErr, json.Unmarshal(data, &r)) == nil && r.Names != nil && r.Grants != nil {
		e.record = &r
		e.used = info.ModTime()
	}
	// The file server's clock may be ahead.
	if now := time.Now(); e.used.After(now) {
		e.used = now
	}
	return e
}

// save only warns of a failure, which costs no more than a pull after a restart.
func (c *Cache) save(id string) {
	c.disk.Lock()
	defer c.disk.Unlock()
	c.mu.Lock()
	e := c.images[id]
	if e == nil || e.record == nil {
		c.mu.Unlock()
		return
	}
	saved := *e.record
	saved.Names = maps.Clone(saved.Names)
	saved.Grants = map[string]registry.Grants{}
	for repository, grants := range e.record.Grants {
		saved.Grants[repository] = grants.WithoutHashes()
	}
	c.mu.Unlock()

	data, err := json.Marshal(saved)
	if err == nil {
		err = c.node.InImages(func(folder *os.Root) error {
			return renameio.WriteFile(id+recordSuffix, data, 0o600, renameio.WithRoot(folder))
		})
	}
	if err != nil {
		c.log.Warn("cannot save an image's record", "path", c.recordPath(id), "error", err)
	}
}

// damage returns nil for a fault of the file server, which says nothing about the file.
func (c *Cache) damage(id string) error {
	if err := squashfs.Check(c.filePath(id)); errors.Is(err, squashfs.ErrDamaged) || errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// verify reports whether an image's file is whole, and forgets the image if it is not.
func (c *Cache) verify(id string) bool {
	if c.damage(id) == nil {
		return true
	}
	defer c.reportChange()
	c.disk.Lock()
	defer c.disk.Unlock()
	// It may have been pulled again meanwhile.
	err := c.damage(id)
	if err == nil {
		return true
	}
	c.log.Warn("an image's file is damaged or gone, and must be pulled again", "path", c.filePath(id), "error", err)
	c.mu.Lock()
	delete(c.images, id)
	c.mu.Unlock()
	c.remove(c.filePath(id))
	c.remove(c.recordPath(id))
	return false
}

// remove only warns of a failure, since the next scan finds the file again.
func (c *Cache) remove(path string) {
	err := c.node.InImages(func(folder *os.Root) error { return folder.Remove(filepath.Base(path)) })
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		c.log.Warn("cannot remove a file from the image cache", "path", path, "error", err)
	}
}
