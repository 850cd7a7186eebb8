// Package image pulls container images, keeps each layer unpacked once, and
// gives every container run a writable overlay of its image.
package image

import (
	"context"
	"net/url"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	v1 "k8s.io/api/core/v1"
)

// Options say how registries are reached, and who hears of changes. HTTPS_PROXY and NO_PROXY apply too.
type Options struct {
	// DockerConfig is the path of a config.json whose credentials serve every
	// pod. It may be empty or missing, and is read again at each pull.
	DockerConfig string
	// CAs are PEM certificates to trust beside the system's.
	CAs []byte
	// Mirrors are tried in order, and then the registry itself.
	Mirrors []Mirror
	// PlainHTTP lists the registries, as host[:port], that may answer without
	// TLS. Loopback always may.
	PlainHTTP []string
	// MaxSize bounds an image in bytes, both as pulled and unpacked. Zero sets no bound.
	MaxSize int64
	// Threshold, if set, gives the eviction threshold of a disk of this capacity. A pull stays above it.
	Threshold func(capacity Room) Room
	// Needed, if set, names the images of the node's pods. They stay even while no container
	// runs from them, as in a back-off. It is called with no lock held.
	Needed func() []string
	// Changed, if set, says that List may differ. It is called with no lock held.
	Changed func()
}

// Room is an amount of a disk.
type Room struct{ Bytes, Inodes int64 }

// Mirror serves a registry's images. It gets only credentials that name it.
type Mirror struct {
	// Registry is as images spell it, such as docker.io.
	Registry string
	// URL's path, if any, goes before each repository's name.
	URL *url.URL
}

// Request asks for a container's image.
type Request struct {
	Name   string
	Policy v1.PullPolicy
	// Critical lets the pull take the disk below the eviction threshold, as the node needs the pod.
	Critical bool
	// Authorized says that the pod has run this very image, and need not prove its right to it again.
	Authorized bool
	// Secrets gives the pod's pull secrets. It is called only when they are needed.
	Secrets func(context.Context) []*v1.Secret
	Event   func(warning bool, reason, message string)
}

// Rootfs is a container run's root file system.
type Rootfs struct {
	Path string
	// ImageID is repository@digest, as a container's status shows it.
	ImageID string
	// Config has the fields that say how to run the image. It is shared between runs: do not change it.
	Config ggcrv1.Config
}

// The reasons for which a container waits for its image.
const (
	ReasonPull        = "ErrImagePull"
	ReasonNeverPull   = "ErrImageNeverPull"
	ReasonInvalidName = "InvalidImageName"
)

// Error says why an image cannot be had. Its text is the container's waiting message.
type Error struct {
	Reason string
	Err    error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }
