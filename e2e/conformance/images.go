package main

import (
	"fmt"
	"os"

	oci "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

const pauseImage = "pause:3.10.1"

// standIn is an image of some layers on top of busybox.
type standIn struct {
	names  []string
	config registry.Config
	files  []registry.Files
}

// hostPrograms go into the stand-ins.
func hostPrograms() []string { return []string{"busybox", "bash", "curl", "nc.openbsd"} }

// pushStandIns makes, from this machine's files, an image for each that the tests
// name, so that no public registry is needed. Only agnhost is the real program.
// Its image also gets the files of more.
func pushStandIns(images *registry.Registry, agnhostPath string, more ...registry.Files) error {
	bash, err := registry.Programs("bash")
	if err != nil {
		return err
	}
	// Some builds of busybox's shell drop variables whose names hold a dash.
	bash["/usr/bin/sh"] = registry.File{Link: "/bin/bash"}
	setuid := registry.Files{"/setuid-bash": {Data: bash["/bin/bash"].Data, Mode: 0o4755}}
	agnhost, err := agnhostFiles(agnhostPath)
	if err != nil {
		return err
	}

	untilStopped := func(command string) []string {
		return []string{"sh", "-c", "trap 'exit 0' INT TERM; " + command + " & wait"}
	}
	return pushAll(images, []standIn{
		{[]string{pauseImage}, registry.Config{Entrypoint: untilStopped("sleep 1000000")}, nil},
		{[]string{"busybox:1.37.0-1"}, registry.Config{Cmd: []string{"sh"}}, []registry.Files{bash}},
		{[]string{"nonroot:1.4"}, registry.Config{Cmd: []string{"sh"}, User: "1234"}, nil},
		{
			[]string{"agnhost:2.56"},
			registry.Config{Entrypoint: []string{"/agnhost"}, Cmd: []string{"pause"}},
			append([]registry.Files{bash, agnhost}, more...),
		},
		{
			[]string{"nonewprivs:1.3"},
			registry.Config{Cmd: []string{"/setuid-bash", "-p", "-c", `echo "Effective uid: $EUID"`}},
			[]registry.Files{bash, setuid},
		},
		{
			[]string{"nginx:1.14-4", "nginx:1.15-4", "httpd:2.4.38-4", "httpd:2.4.39-4"},
			registry.Config{Cmd: untilStopped("httpd -f -h /www")},
			[]registry.Files{{"/www/index.html": registry.Text("It works.\n")}},
		},
	})
}

func agnhostFiles(path string) (registry.Files, error) {
	program, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	authority, err := controlplane.NewAuthority("agnhost")
	if err != nil {
		return nil, err
	}
	pair, err := authority.Issue(controlplane.User{Name: "localhost"}, "localhost")
	if err != nil {
		return nil, err
	}
	files, err := registry.Programs("curl", "nc.openbsd")
	if err != nil {
		return nil, err
	}
	files["/agnhost"] = registry.File{Data: program}
	files["/localhost.crt"], files["/localhost.key"] = registry.Text(string(pair.Cert)), registry.Text(string(pair.Key))
	for link, target := range map[string]string{"/agnhost-2": "agnhost", "/bin/nc": "nc.openbsd", "/bin/sh": "bash"} {
		files[link] = registry.File{Link: target}
	}
	return files, nil
}

func pushAll(images *registry.Registry, standIns []standIn) error {
	busybox, err := registry.Busybox()
	if err != nil {
		return err
	}
	for _, s := range standIns {
		if err := s.push(images, busybox); err != nil {
			return fmt.Errorf("the image %s: %w", s.names[0], err)
		}
	}
	return nil
}

func (s standIn) push(images *registry.Registry, base oci.Layer) error {
	layers := []oci.Layer{base}
	for _, files := range s.files {
		layer, err := files.Gzip()
		if err != nil {
			return err
		}
		layers = append(layers, layer)
	}
	s.config.Env = []string{"PATH=/usr/bin:/bin"}
	image, err := registry.Image(s.config, layers...)
	if err != nil {
		return err
	}
	for _, name := range s.names {
		if _, err := images.Push(name, image); err != nil {
			return err
		}
	}
	return nil
}
