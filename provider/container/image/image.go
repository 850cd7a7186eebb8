// Package image pulls and imports container images, keeps each layer unpacked once, and
// gives every container run a writable overlay of its image.
package image

import (
	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// Options are those of Open.
type Options struct {
	Registry registry.Options
	// Threshold, if set, gives the eviction threshold of a disk of this capacity. A pull stays above it.
	Threshold func(capacity Space) Space
	// Needed, if set, names the images of the node's pods. They stay even while no container
	// runs from them, as in a back-off. It is called with no lock held.
	Needed func() []string
	// Changed, if set, says that List may differ. It is called with no lock held.
	Changed func()
}

// Space is an amount of disk space and of inodes.
type Space struct{ Bytes, Inodes int64 }

// Rootfs is a container run's root file system.
type Rootfs struct {
	Path string
	// ImageID is repository@digest, as a container's status shows it.
	ImageID string
	// Config has the fields that say how to run the image. It is shared between runs: do not change it.
	Config ggcrv1.Config
}
