//go:build linux

package image

import (
	"fmt"
	"strings"

	"github.com/distribution/reference"
)

const dockerHub = "docker.io"

// imageName is a reference in full. It has a digest or a tag, never both.
type imageName struct {
	registry, path string
	tag, digest    string
}

func parseName(text string) (imageName, error) {
	ref, err := reference.ParseDockerRef(text)
	if err != nil {
		return imageName{}, fmt.Errorf("couldn't parse image name %q: %w", text, err)
	}
	name := imageName{registry: reference.Domain(ref), path: reference.Path(ref)}
	// The library takes a host such as a_b.example for part of the path.
	if name.registry == "" {
		return imageName{}, fmt.Errorf("couldn't parse image name %q: its registry is not a valid host name", text)
	}
	switch ref := ref.(type) {
	case reference.Digested:
		name.digest = ref.Digest().String()
	case reference.Tagged:
		name.tag = ref.Tag()
	}
	return name, nil
}

func (n imageName) repository() string      { return n.registry + "/" + n.path }
func (n imageName) at(digest string) string { return n.repository() + "@" + digest }

func (n imageName) String() string {
	if n.digest != "" {
		return n.at(n.digest)
	}
	return n.repository() + ":" + n.tag
}

// canonicalHost gives Docker Hub's several names one spelling.
func canonicalHost(host string) string {
	host = strings.ToLower(host)
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		return dockerHub
	}
	return host
}
