// Package registry is a real image registry in memory, and makes images for it
// from local files.
package registry

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/google/go-containerregistry/pkg/name"
	server "github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Registry serves plain HTTP on loopback until the program ends.
type Registry struct {
	// Handler serves the same images, for a front with TLS or a password.
	http.Handler
	// Host is the address and port.
	Host string
}

// Start returns an empty registry.
func Start() *Registry {
	handler := server.New(server.Logger(log.New(io.Discard, "", 0)))
	return &Registry{Handler: handler, Host: httptest.NewServer(handler).Listener.Addr().String()}
}

// Push stores an image or an index as repository:tag, and returns its full name.
func (r *Registry) Push(tagged string, image remote.Taggable) (string, error) {
	tag, err := name.NewTag(r.Host + "/" + tagged)
	if err != nil {
		return "", err
	}
	return tag.Name(), remote.Push(tag, image)
}

// PushBusybox stores an image of Busybox alone, and returns its full name.
func (r *Registry) PushBusybox(config Config) (string, error) {
	layer, err := Busybox()
	if err != nil {
		return "", err
	}
	image, err := Image(config, layer)
	if err != nil {
		return "", err
	}
	return r.Push("busybox:1", image)
}
