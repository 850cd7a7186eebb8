// Package containerspec decides what a container runs, as whom and with which privileges, as the
// kubelet and containerd do between them. It serves the runtimes that have images.
package containerspec

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/signal"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// DefaultPath is the variable for an image that sets none.
const DefaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Image is the part of an image's configuration that describes its process.
type Image struct {
	Entrypoint, Cmd, Env []string
	WorkingDir           string
}

// Process is a container's main process. Env lacks HOME, unless the pod or the image sets it.
type Process struct {
	Args, Env []string
	Dir       string
}

// NewProcess fills the gaps of a container's spec from its image.
func NewProcess(spec *v1.Container, env provider.Env, image Image, hostname string) (Process, error) {
	// This is how a Dockerfile drops the entrypoint of its base image.
	if slices.Equal(image.Entrypoint, []string{""}) {
		image.Entrypoint = nil
	}
	args := slices.Concat(env.Command, env.Args)
	switch {
	case len(env.Command) > 0:
	case len(args) > 0:
		args = slices.Concat(image.Entrypoint, args)
	default:
		args = slices.Concat(image.Entrypoint, image.Cmd)
	}
	if len(args) == 0 {
		return Process{}, errors.New("no command specified, by the pod or by the image")
	}
	// runc refuses an entry that is not name=value, and containerd drops it.
	fromImage := slices.DeleteFunc(slices.Clone(image.Env), func(entry string) bool { return strings.Index(entry, "=") < 1 })
	// An image's later value of a name overrides its earlier one.
	slices.Reverse(fromImage)
	environ := provider.WithDefaults(env.Environ(), slices.Concat([]string{"HOSTNAME=" + hostname}, fromImage, []string{DefaultPath})...)
	if spec.TTY {
		environ = provider.WithDefaults(environ, provider.DefaultTerminal)
	}
	return Process{Args: args, Env: environ, Dir: path.Join("/", cmp.Or(spec.WorkingDir, image.WorkingDir))}, nil
}

// StopSignal returns the signal that an image names, or zero. As under containerd, an unknown one does not block the start.
func StopSignal(c supervisor.Container, name string, record func(provider.Event)) syscall.Signal {
	number, err := signal.ParseSignal(name)
	if err == nil {
		return number
	}
	if name != "" {
		record(provider.Event{
			Pod: c.Pod, Container: c.Spec.Name, Warning: true, Reason: "InvalidStopSignal",
			Message: fmt.Sprintf("The image's stop signal %q is unknown, and is ignored", name),
		})
	}
	return 0
}
