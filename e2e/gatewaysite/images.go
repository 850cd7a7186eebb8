package gatewaysite

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"strings"

	oci "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vkubelet/vkubelet/e2e/registry"
)

// The images, by the names that every network can pull.
const (
	// Busybox is always there.
	Busybox = RegistryAddress + "/busybox:1"
	// Vkubelet is made from the binary under test, as a release's is. See PushVkubelet.
	Vkubelet = RegistryAddress + "/vkubelet:test"
	// Postgres is Busybox with psql. See PushPostgres.
	Postgres = RegistryAddress + "/postgres:1"
)

// postgresPrefix is where the image Postgres has psql and its own libraries.
const postgresPrefix = "/opt/postgres"

func (s *Site) pushBusybox() error {
	// The command is for a kubelet, whose pause image this is.
	_, err := s.images.PushBusybox(registry.Config{Env: []string{"PATH=/bin"}, Cmd: []string{"sleep", "1000000"}})
	return err
}

// PushVkubelet makes the image Vkubelet. StartGateway and StartRemote call it.
func (s *Site) PushVkubelet(ctx context.Context) error {
	return s.vkubeletImage.do(ctx, func(context.Context) error {
		const program = "/usr/bin/vkubelet"
		binary, err := os.ReadFile(s.binary)
		if err != nil {
			return err
		}
		return s.push(Vkubelet, registry.Config{Entrypoint: []string{program}, User: "65532:65532"}, registry.Files{program: {Data: binary}})
	})
}

// PushPostgres makes the image Postgres. The server's files are too many to copy: its pod mounts them.
func (s *Site) PushPostgres(ctx context.Context) error {
	return s.postgresImage.do(ctx, func(context.Context) error {
		busybox, err := registry.Busybox()
		if err != nil {
			return err
		}
		files := registry.Files{}
		for _, name := range []string{"psql", "postgres"} {
			needed, err := registry.Programs(filepath.Join(s.postgresDir(), "bin", name))
			if err != nil {
				return err
			}
			for place, file := range needed {
				if _, own, found := strings.Cut(place, s.postgresDir()); !found {
					files[place] = file
				} else if name == "psql" {
					files[path.Join(postgresPrefix, own)] = file
				}
			}
		}
		return s.push(Postgres, registry.Config{Env: []string{"PATH=/bin:" + postgresPrefix + "/bin"}}, files, busybox)
	})
}

func (s *Site) postgresDir() string { return filepath.Dir(filepath.Dir(s.programs.postgres)) }

func (s *Site) push(name string, config registry.Config, files registry.Files, base ...oci.Layer) error {
	layer, err := files.Tar()
	if err != nil {
		return err
	}
	image, err := registry.Image(config, append(base, layer)...)
	if err != nil {
		return err
	}
	_, err = s.images.Push(path.Base(name), image)
	return err
}
