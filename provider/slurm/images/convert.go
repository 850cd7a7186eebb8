package images

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/vkubelet/vkubelet/provider/slurm/images/squashfs"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// maxAccountsSize is how much is kept of /etc/passwd, and of /etc/group. Each pod's manifest has a copy.
const maxAccountsSize = 256 << 10

// accounts are an image's /etc/passwd and /etc/group.
type accounts struct {
	Passwd string `json:"passwd,omitempty"`
	Group  string `json:"group,omitempty"`
}

// convert writes an image to file as its layers arrive. It needs no other space.
func convert(ctx context.Context, download registry.Download, maxSize int64, file squashfs.File) (found accounts, err error) {
	done := make(chan struct{})
	goAtLowPriority(func() {
		defer close(done)
		found, err = flatten(ctx, download, maxSize, file)
	})
	<-done
	return found, err
}

func flatten(ctx context.Context, download registry.Download, maxSize int64, file squashfs.File) (found accounts, err error) {
	content := squashfs.NewWriter(file, goAtLowPriority)
	defer content.Close()
	t := newTree(content, maxSize)
	if err := readLayers(ctx, download.Source, download.Image.Layers, maxSize, t.addLayer); err != nil {
		return accounts{}, err
	}
	addMountPoints(t.root)
	if err := t.configureAPT(); err != nil {
		return accounts{}, err
	}
	if err := content.Finish(t.root); err != nil {
		return accounts{}, err
	}
	if found.Passwd, err = t.readLines("etc/passwd"); err != nil {
		return accounts{}, err
	}
	found.Group, err = t.readLines("etc/group")
	return found, err
}

func readLayers(ctx context.Context, from registry.Source, layers []registry.Blob, maxSize int64, use func(archive io.Reader) error) error {
	for _, layer := range layers {
		if err := registry.ReadLayer(ctx, from, layer, maxSize, use); err != nil {
			return fmt.Errorf("layer %s: %w", layer.Digest, err)
		}
	}
	return nil
}

// addMountPoints gives the image the real folders that Apptainer mounts on. What the image had in
// /.singularity.d is dropped, since Apptainer would run its scripts before the container is confined.
func addMountPoints(root *squashfs.Node) {
	for _, name := range []string{"dev", "proc", "sys", ".singularity.d"} {
		root.Children[name] = newFolder(0o755)
	}
	for _, name := range []string{"env", "libs"} {
		root.Children[".singularity.d"].Children[name] = newFolder(0o755)
	}
	if root.Children["etc"] == nil {
		root.Children["etc"] = newFolder(0o755)
	}
}

// configureAPT keeps apt from switching to a user of its own for downloads, which a container with one UID cannot do.
func (t *tree) configureAPT() error {
	const setting = "APT::Sandbox::User \"root\";\n"
	dir, _ := t.walk("etc/apt/apt.conf.d", false) // A loop of links leads to no folder.
	if dir == nil || !dir.Mode.IsDir() {
		return nil
	}
	file := &squashfs.Node{Mode: 0o644}
	dir.Children["99vkubelet-one-user"] = file
	return t.content.WriteContent(file, strings.NewReader(setting), int64(len(setting)))
}

// readLines returns as many whole lines as maxAccountsSize allows, and none unless the path leads to a regular file.
func (t *tree) readLines(name string) (string, error) {
	file, _ := t.walk(name, false) // A loop of links leads to no file.
	if file == nil || !file.Mode.IsRegular() {
		return "", nil
	}
	data, err := t.content.ReadContent(file, maxAccountsSize)
	if len(data) == maxAccountsSize {
		data = data[:bytes.LastIndexByte(data, '\n')+1]
	}
	return string(data), err
}
