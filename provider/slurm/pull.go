package slurm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// pullErrorShown is how long ErrImagePull shows before ImagePullBackOff.
const pullErrorShown = 3 * time.Second

// containerImage is where one container stands with the image that its spec names.
type containerImage struct {
	name  string
	image *spool.Image
	// waiting says why the last pull failed, which it did at failedAt.
	waiting  *v1.ContainerStateWaiting
	failedAt time.Time
	// pulledAfter is the ID of the container's run whose exit the last pull followed.
	pulledAfter string
	// cancel, if not nil, gives up the pull in flight.
	cancel context.CancelFunc
}

// keepImages pulls the images that the pod lacks.
func (p *slurmProvider) keepImages(j *podJob, m *moment) {
	c := &j.contents
	if c.resolvedPod == nil {
		return
	}
	if c.images == nil {
		c.images = map[string]*containerImage{}
	}
	if c.verifyDue {
		p.start(j, m, task{kind: taskVerify}, p.verifyImages)
	}
	for _, spec := range podspec.Containers(c.resolvedPod) {
		pull, pulled := task{taskPull, spec.Name}, c.images[spec.Name]
		if pulled == nil || pulled.name != spec.Image {
			if pulled != nil && pulled.cancel != nil {
				pulled.cancel()
			}
			pulled = &containerImage{name: spec.Image}
			c.images[spec.Name] = pulled
			j.skipBackOff(pull)
		}
		exited := j.facts.awaitsRestart(spec.Name)
		if pulled.image != nil && (spec.ImagePullPolicy != v1.PullAlways || exited == "" || exited == pulled.pulledAfter) {
			continue
		}
		p.start(j, m, pull, func(j *podJob) work { return p.pull(j, spec.Container, pulled) })
		if failed := pulled.waiting; failed != nil && failed.Reason == registry.ReasonPull && m.reached(pulled.failedAt.Add(pullErrorShown)) {
			notice := fmt.Sprintf("Back-off pulling image %q", spec.Image)
			pulled.waiting = &v1.ContainerStateWaiting{Reason: "ImagePullBackOff", Message: fmt.Sprintf("%s: %s: %s", notice, failed.Reason, failed.Message)}
			c.dirty = true
			p.event(j, provider.Event{Container: spec.Name, Reason: "BackOff", Message: notice})
			p.event(j, provider.Event{Container: spec.Name, Warning: true, Reason: "Failed", Message: "Error: " + pulled.waiting.Reason})
		}
	}
}

// awaitsRestart returns the ID of a container's last run while the next one has yet to start, and otherwise "".
func (f *facts) awaitsRestart(container string) string {
	if f.report == nil {
		return ""
	}
	for _, c := range slices.Concat(f.report.Status.InitContainers, f.report.Status.Containers) {
		if last := c.LastTerminationState.Terminated; c.Name == container && c.State.Waiting != nil && last != nil {
			return last.ContainerID
		}
	}
	return ""
}

// verifyImages has each image whose file is gone pulled again.
func (p *slurmProvider) verifyImages(j *podJob) work {
	c := &j.contents
	c.verifyDue = false
	files := slices.Clone(c.imageFiles)
	return func() (func(), error) {
		err := p.inFolder(func() error {
			files = slices.DeleteFunc(files, func(file string) bool {
				_, err := os.Stat(file)
				return !errors.Is(err, fs.ErrNotExist)
			})
			return nil
		})
		if err != nil {
			return nil, err
		}
		return func() {
			for _, pulled := range c.images {
				if pulled.image != nil && slices.Contains(files, pulled.image.File) {
					pulled.image = nil
				}
			}
		}, nil
	}
}

func (p *slurmProvider) pull(j *podJob, spec *v1.Container, pulled *containerImage) work {
	c, pod := &j.contents, j.facts.pod
	exited := j.facts.awaitsRestart(spec.Name)
	ctx, cancel := context.WithCancel(j.preparing)
	pulled.cancel = cancel
	request := registry.Request{
		Name: spec.Image, Policy: spec.ImagePullPolicy, Secrets: c.inputs.PullSecrets,
		Event: func(warning bool, reason, message string) {
			p.host.Observer.Event(provider.Event{Pod: pod, Container: spec.Name, Warning: warning, Reason: reason, Message: message})
		},
	}
	return func() (func(), error) {
		defer cancel()
		image, err := p.images.Get(ctx, request)
		if ctx.Err() != nil {
			return nil, nil // The image is no longer wanted, and the next must not back off for it.
		}
		return func() {
			pulled.pulledAfter = exited
			if err != nil && pulled.image != nil {
				// The restart makes do with the image that it had, as it would with no agent.
				return
			}
			pulled.image, pulled.waiting = image, nil
			c.dirty = true
			if err != nil {
				pulled.waiting = &v1.ContainerStateWaiting{Reason: registry.ReasonPull, Message: err.Error()}
				pulled.failedAt = time.Now()
				if failure, ok := errors.AsType[*registry.Error](err); ok {
					pulled.waiting.Reason = failure.Reason
				}
			} else if !slices.Contains(c.imageFiles, image.File) {
				c.imageFiles = append(c.imageFiles, image.File)
			}
		}, err
	}
}
