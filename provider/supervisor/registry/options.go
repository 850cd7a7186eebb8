// Package registry gets container images from their registries as the kubelet does: pull
// policies, pull secrets, mirrors, events and waiting reasons. How an image is kept is left to a Store.
package registry

import (
	"cmp"
	"math"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// Options say how registries are reached. HTTPS_PROXY and NO_PROXY apply too.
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
}

// Complete reads the files that the options name, and finds the default Docker config.
func (o *Options) Complete(loader *setting.Loader) {
	o.CAs = loader.ReadAuthorities("VKUBELET_REGISTRY_CA", o.CAFile)
	// Only a file that the operator names has to exist.
	loader.ReadFile("VKUBELET_DOCKER_CONFIG", o.DockerConfig)
	if o.DockerConfig == "" {
		o.DockerConfig = defaultDockerConfig(loader.Getenv("DOCKER_CONFIG"), loader.Getenv("HOME"))
	}
}

// SizeLimit is MaxSize, with no limit as the largest number.
func (o *Options) SizeLimit() int64 { return cmp.Or(int64(o.MaxSize), math.MaxInt64) }

func defaultDockerConfig(dir, home string) setting.Path {
	if home == "" && os.Geteuid() == 0 {
		home = "/root" // systemd sets no HOME for a unit without User=
	}
	switch {
	case dir != "":
		return setting.Path(filepath.Join(dir, "config.json"))
	case home != "":
		return setting.Path(filepath.Join(home, ".docker", "config.json"))
	}
	return ""
}
