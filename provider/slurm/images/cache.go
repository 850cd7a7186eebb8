// Package images keeps the images of a Node's pods in the shared folder, each as one
// SquashFS file that Apptainer runs and one small record.
//
// The folder may be NFS or Lustre, and two agents may use it for a moment during a failover.
// So nothing is locked, a file appears only when it is whole, and a whole one is never replaced.
package images

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	// parallelPulls is low, since a login node has other users. Each pull keeps up to three threads busy.
	parallelPulls = 3
	// handOverTime is how long a file stays after Get has returned it. By then InUse must name it.
	handOverTime = 10 * time.Second
)

// Options are those of Open.
type Options struct {
	Registry registry.Options
	// MaxSize is the most that the images' files take together, those being written included.
	MaxSize int64
	// InUse names the files that pods need, as in spool.Image.File. It must name a file within
	// ten seconds of the Get that returned it. It is called only during a Get, with no lock held.
	InUse func() []string
	// Changed, if set, says that List may differ. It is called with no lock held.
	Changed func()
}

// Cache holds the images. Its methods may be called concurrently.
type Cache struct {
	node         spool.Dir
	options      Options
	log          *slog.Logger
	puller       *registry.Puller
	handOverTime time.Duration

	builds registry.Flights[struct{}]
	slots  chan struct{}

	// disk is held to change the folder, and taken before mu. A Get of a cached image does not wait for it.
	disk sync.Mutex

	mu     sync.Mutex
	images map[string]*entry // by ID
	// reserved is the space of the files that are being written.
	reserved int64
	// misfits saves a retry from downloading an image only to find again that it is too large.
	misfits map[origin]misfit
}

// entry is an image's file.
type entry struct {
	// record is nil if it is lost. The file then counts, and may be in use, but is pulled again.
	record *record
	size   int64
	used   time.Time
}

// Open loads the cache of a Node, and makes the folder if need be. It removes no image.
func Open(node spool.Dir, options Options, log *slog.Logger) (*Cache, error) {
	client, err := registry.NewClient(options.Registry)
	if err != nil {
		return nil, err
	}
	c := &Cache{
		node: node, options: options, log: log, handOverTime: handOverTime,
		builds: registry.Flights[struct{}]{WaitsForCleanUp: true}, slots: make(chan struct{}, parallelPulls),
		images: map[string]*entry{}, misfits: map[origin]misfit{},
	}
	c.puller = registry.NewPuller(client, store{c}, log)
	// If a deposed leader is still writing a file, its pull is of no more use.
	if err := c.scan(0); err != nil {
		return nil, fmt.Errorf("opening the image cache: %w", err)
	}
	return c, nil
}

// Get applies the request's pull policy. Unless ctx has ended, its error is a *registry.Error,
// which has the waiting reason and whose event has been sent.
func (c *Cache) Get(ctx context.Context, request registry.Request) (*spool.Image, error) {
	for {
		id, repoDigest, err := c.puller.Ensure(ctx, request)
		if err != nil {
			return nil, err
		}
		r := c.use(id)
		if r == nil { // It has gone in this moment.
			continue
		}
		// The record's time is that of the last use. Touching the image would empty the NFS caches of running jobs.
		now := time.Now()
		if c.node.InImages(func(folder *os.Root) error { return folder.Chtimes(id+recordSuffix, now, now) }) != nil {
			c.save(id)
		}
		return &spool.Image{
			Name: request.Name, ID: repoDigest, File: c.filePath(id),
			Entrypoint: r.Config.Entrypoint, Cmd: r.Config.Cmd, Env: r.Config.Env,
			WorkingDir: r.Config.WorkingDir, User: r.Config.User, StopSignal: r.Config.StopSignal,
			Volumes: slices.Sorted(maps.Keys(r.Config.Volumes)), Passwd: r.Accounts.Passwd, Group: r.Accounts.Group,
		}, nil
	}
}

// use keeps an image from removal for a while. It returns nil if the image is not here.
func (c *Cache) use(id string) *record {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.images[id]
	if e == nil || e.record == nil {
		return nil
	}
	e.used = time.Now()
	return e.record
}

// List returns the images for the Node's status, each with its digests before its tags. It never waits for the folder.
func (c *Cache) List() []v1.ContainerImage {
	c.mu.Lock()
	defer c.mu.Unlock()
	var list []v1.ContainerImage
	for _, e := range c.images {
		if e.record == nil || len(e.record.Names) == 0 {
			continue
		}
		var digests, tags []string
		for _, name := range slices.Sorted(maps.Keys(e.record.Names)) {
			if strings.Contains(name, "@") {
				digests = append(digests, name)
			} else {
				tags = append(tags, name)
			}
		}
		list = append(list, v1.ContainerImage{Names: append(digests, tags...), SizeBytes: e.size})
	}
	return list
}

func (c *Cache) reportChange() {
	if c.options.Changed != nil {
		c.options.Changed()
	}
}
