package registry

import (
	"fmt"
	"strings"

	"github.com/distribution/reference"
)

const dockerHub = "docker.io"

// Name is a reference in full. It has a digest or a tag, never both.
type Name struct {
	registry, path string
	Tag, Digest    string
}

// ParseName fills in what a name leaves out, as Docker does.
func ParseName(text string) (Name, error) {
	ref, err := reference.ParseDockerRef(text)
	if err != nil {
		return Name{}, fmt.Errorf("couldn't parse image name %q: %w", text, err)
	}
	name := Name{registry: reference.Domain(ref), path: reference.Path(ref)}
	// The library takes a host such as a_b.example for part of the path.
	if name.registry == "" {
		return Name{}, fmt.Errorf("couldn't parse image name %q: its registry is not a valid host name", text)
	}
	switch ref := ref.(type) {
	case reference.Digested:
		name.Digest = ref.Digest().String()
	case reference.Tagged:
		name.Tag = ref.Tag()
	}
	return name, nil
}

// Repository is the name without its tag or digest.
func (n Name) Repository() string { return n.registry + "/" + n.path }

// At is the name of a digest in the same repository.
func (n Name) At(digest string) string { return n.Repository() + "@" + digest }

func (n Name) String() string {
	if n.Digest != "" {
		return n.At(n.Digest)
	}
	return n.Repository() + ":" + n.Tag
}

// canonicalHost gives Docker Hub's several names one spelling.
func canonicalHost(host string) string {
	host = strings.ToLower(host)
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		return dockerHub
	}
	return host
}
