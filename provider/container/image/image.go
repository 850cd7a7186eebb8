// Package image pulls and imports container images, keeps each layer unpacked once, and
// gives every container run a writable overlay of its image.
package image

import (
	"context"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// Options say how registries are reached, and who hears of changes. HTTPS_PROXY and NO_PROXY apply too.
type Options struct {
	// DockerConfig may be empty or missing, and is read again at each pull.
	DockerConfig setting.Path `env:"VKUBELET_DOCKER_CONFIG" default:"config.json in DOCKER_CONFIG, else in ~/.docker" allowed:"the path of a Docker config file" doc:"Registry credentials for every pod, besides its own imagePullSecrets."`
	CAFile       setting.Path `env:"VKUBELET_REGISTRY_CA" allowed:"the path of a file of PEM certificates" doc:"Authorities trusted for registries, besides the host's."`
	// A mirror gets only credentials that name it.
	Mirrors   setting.Mirrors    `env:"VKUBELET_REGISTRY_MIRRORS" allowed:"registry=URL pairs joined by commas, such as docker.io=https://mirror.example.com" doc:"Mirrors to try, in order, before a registry. Name a registry again to give it another."`
	PlainHTTP setting.Registries `env:"VKUBELET_PLAIN_HTTP_REGISTRIES" allowed:"host or host:port, joined by commas" doc:"Registries that may be reached without TLS, as those on loopback always may."`
	MaxSize   setting.Bytes      `env:"VKUBELET_IMAGE_MAX_SIZE" envDefault:"100Gi" min:"0" doc:"The largest image that is pulled or imported, both as downloaded and unpacked; 0 sets no limit."`

	// CAs is the content of CAFile.
	CAs []byte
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
