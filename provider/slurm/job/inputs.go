//go:build linux

package job

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/netfs"
)

const (
	// rereadPeriod is how often the Manifest's file is read while there is no link.
	rereadPeriod = 10 * time.Second
	// refreshTimeout is the longest that a slow agent delays a container's start.
	refreshTimeout = time.Second
	// freshFor is how long the answer to one refresh serves for containers' first starts.
	freshFor = 2 * time.Second
)

var errNotSent = errors.New("the agent has yet to send it")

// manifests holds the latest Manifest, from the file or the link, whichever is ahead.
type manifests struct {
	dir    spool.JobDir
	uplink *uplink
	latest *latest[*spool.Manifest]
	clock  *latest[agentClock]
	// reread has the file read at once.
	reread chan struct{}

	// mu guards the fields below. It is taken after the lock of latest.
	mu sync.Mutex
	// filesVersion counts the changes of the volumes' content.
	filesVersion uint64
	// arrivals counts the Manifests that brought what a container was waiting for.
	arrivals    int
	refreshedAt time.Time
	started     sets.Set[string]
}

func newManifests(dir spool.JobDir, first *spool.Manifest, uplink *uplink) *manifests {
	return &manifests{dir: dir, uplink: uplink, latest: newLatest(first), clock: newLatest(agentClock{}), reread: make(chan struct{}, 1), started: sets.New[string]()}
}

// SetManifest ignores one that is out of date.
func (m *manifests) SetManifest(next *spool.Manifest) {
	if !next.SentAt.IsZero() {
		m.clock.set(agentClock{agent: next.SentAt, own: time.Now()})
	}
	m.latest.update(func(old *spool.Manifest) *spool.Manifest {
		if next.Revision <= old.Revision {
			return old
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		if !reflect.DeepEqual(old.Volumes, next.Volumes) {
			m.filesVersion++
		}
		for name, container := range next.Containers {
			if canStart(container) && !canStart(old.Containers[name]) {
				m.arrivals++
			}
		}
		return next
	})
}

func canStart(container spool.Container) bool { return container.Image != nil && container.Env != nil }

// followFile reads the file when asked to, and now and then while there is no link.
func (m *manifests) followFile(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-m.reread:
		case <-time.After(rereadPeriod):
			if m.uplink.state.get().agent != nil {
				continue
			}
		}
		// The pod goes on with what it has until the file can be read.
		if manifest, err := m.dir.ReadManifest(); err == nil {
			m.SetManifest(manifest)
		}
	}
}

// refresh has the agent resolve the inputs anew, if it is there and answers in time.
func (m *manifests) refresh(ctx context.Context, timeout time.Duration) {
	agent := m.uplink.state.get().agent
	if agent == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if manifest, err := agent.Refresh(ctx); err == nil {
		m.SetManifest(manifest)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refreshedAt = time.Now()
}

// needsRefresh notes a start of the container, and reports whether the variables may be older than the kubelet's would be.
func (m *manifests) needsRefresh(container string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	restart := m.started.Has(container)
	m.started.Insert(container)
	return restart || time.Since(m.refreshedAt) > freshFor
}

// image is for the runtime, which finds the Node's folder at node.
func (m *manifests) image(spec *v1.Container, node spool.Dir) (*spool.Image, error) {
	container := m.latest.get().Containers[spec.Name]
	if container.Image != nil && container.Image.Name == spec.Image {
		image := *container.Image
		image.File = string(node) + strings.TrimPrefix(image.File, string(m.dir.Node()))
		// A site may purge the file while the job is queued. The agent then pulls it again.
		netfs.Revalidate(filepath.Dir(image.File))
		if _, err := os.Stat(image.File); errors.Is(err, fs.ErrNotExist) {
			return nil, &supervisor.WaitError{Reason: "ContainerCreating", Err: fmt.Errorf("image %q is gone from the shared folder", spec.Image)}
		}
		return &image, nil
	}
	waiting := container.Waiting
	if waiting == nil {
		waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating", Message: fmt.Sprintf("image %q: %v", spec.Image, errNotSent)}
	}
	// The agent pulls, and records the events of that.
	return nil, &supervisor.WaitError{Reason: waiting.Reason, Err: errors.New(waiting.Message), EventRecorded: true}
}

// inputs answers from the latest Manifest.
type inputs struct {
	supervisor.NoCluster
	manifests *manifests
	// Inputs that differ in arrivals make the supervisor retry at once what has failed to start.
	arrivals int
}

func (m *manifests) inputs() inputs {
	m.mu.Lock()
	defer m.mu.Unlock()
	return inputs{manifests: m, arrivals: m.arrivals}
}

func (in inputs) Env(ctx context.Context, spec *v1.Container, facts provider.EnvFacts) (provider.Env, error) {
	if in.manifests.needsRefresh(spec.Name) {
		in.manifests.refresh(ctx, refreshTimeout)
	}
	manifest := in.manifests.latest.get()
	switch container := manifest.Containers[spec.Name]; {
	case container.Env != nil:
		return withFacts(*container.Env, manifest.PodIPToken, facts), nil
	case container.Waiting != nil:
		return provider.Env{}, errors.New(container.Waiting.Message)
	default:
		return provider.Env{}, fmt.Errorf("the container's environment: %w", errNotSent)
	}
}

// withFacts returns a copy that has the pod's address in place of the token, and the runtime's own variables.
func withFacts(resolved provider.Env, podIPToken string, facts provider.EnvFacts) provider.Env {
	replace := func(text string) string {
		if podIPToken == "" || len(facts.PodIPs) == 0 {
			return text
		}
		return strings.ReplaceAll(text, podIPToken, facts.PodIPs[0])
	}
	env := resolved
	env.Vars = slices.Clone(facts.Vars)
	for _, variable := range resolved.Vars {
		if !slices.ContainsFunc(facts.Vars, func(own provider.EnvVar) bool { return own.Name == variable.Name }) {
			env.Vars = append(env.Vars, provider.EnvVar{Name: variable.Name, Value: replace(variable.Value)})
		}
	}
	env.Command = slices.Clone(resolved.Command)
	env.Args = slices.Clone(resolved.Args)
	for _, words := range [][]string{env.Command, env.Args} {
		for i, word := range words {
			words[i] = replace(word)
		}
	}
	env.VolumeMounts = slices.Clone(resolved.VolumeMounts)
	for i, mount := range env.VolumeMounts {
		env.VolumeMounts[i].SubPath = replace(mount.SubPath)
	}
	return env
}

func (in inputs) Files(_ context.Context, spec *v1.Volume) ([]provider.File, error) {
	switch volume, known := in.manifests.latest.get().Volumes[spec.Name]; {
	case !known:
		return nil, errNotSent
	case volume.Error != "":
		return nil, errors.New(volume.Error)
	default:
		return slices.Clone(volume.Files), nil
	}
}

func (in inputs) FilesVersion() uint64 {
	in.manifests.mu.Lock()
	defer in.manifests.mu.Unlock()
	return in.manifests.filesVersion
}
