// Package images keeps the images of a Node's pods in the shared folder, each as one
// SquashFS file that Apptainer runs.
package images

import (
	"context"
	"errors"
	"log/slog"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// Options are those of Open.
type Options struct {
	Registry registry.Options
	// MaxSize is the most that the cache's files take together.
	MaxSize int64
	// InUse names the files that pods need, as in spool.Image.File. It is called with no lock held.
	InUse func() []string
	// Changed, if set, says that List may differ. It is called with no lock held.
	Changed func()
}

// Cache holds the images. Its methods may be called concurrently.
type Cache struct{}

// Open loads the cache in dir, and makes the folder if need be.
func Open(string, Options, *slog.Logger) (*Cache, error) { return &Cache{}, nil }

// Get applies the request's pull policy. Unless ctx has ended, its error is a *registry.Error,
// which has the waiting reason and whose event has been sent.
func (*Cache) Get(context.Context, registry.Request) (*spool.Image, error) {
	return nil, &registry.Error{Reason: registry.ReasonPull, Err: errors.New("images cannot be pulled yet")}
}

// List returns the images, for the Node's status.
func (*Cache) List() []v1.ContainerImage { return nil }
