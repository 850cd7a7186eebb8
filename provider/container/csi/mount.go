//go:build linux

package csi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

var errReleased = errors.New("the volume is being unmounted")

// Mount stages and publishes a volume, and returns where it is. Whatever it returns, Unmount must follow.
func (m *Manager) Mount(ctx context.Context, r Request) (path string, err error) {
	if err := m.opts.Dir.Problem(); err != nil {
		return "", err
	}
	s, err := r.source()
	if err != nil {
		return "", err
	}
	return m.store.targetPath(s), m.detached(ctx, func() error { return m.mount(ctx, r, s, false) })
}

// Resume takes note of a volume that Mount, perhaps an earlier agent's, has put at path. It asks nothing
// of a driver or the cluster. It returns false if nothing is known of that, and Mount must be called again.
func (m *Manager) Resume(r Request, path string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.pods[r.Pod.UID][path]
	if p == nil || p.target.record == nil || p.wanted.Err() != nil {
		return false
	}
	p.ready = true
	m.keepPublished(p, r)
	return true
}

// mount leaves a volume that is ready alone, unless it is to be republished.
func (m *Manager) mount(ctx context.Context, r Request, s source, republish bool) error {
	policy, err := m.lookUp(ctx, s, r.Inputs)
	if err != nil {
		return err
	}
	if err := policy.checkOffline(s); err != nil {
		return err
	}
	intent := record{
		Driver: s.Driver, Handle: s.Handle, Node: m.host.NodeName, Path: m.store.targetPath(s), Attach: policy.attaches(s),
		Name: s.name, Mode: s.mode, Pod: r.Pod.UID, Republish: ptr.Deref(policy.RequiresRepublish, false),
		PodVolume: r.Volume.Name, Namespace: r.Pod.Namespace, Claim: s.claim,
	}
	p, err := m.use(ctx, intent)
	if err != nil {
		return err
	}
	if err := m.acquire(ctx, p.busy); err != nil {
		return err
	}
	defer p.busy.unlock()
	var ready bool
	var staging mountPoint
	m.locked(func() { ready, staging = p.ready, p.volume.staging })
	if ready && !republish {
		return nil
	}

	c, err := m.connect(ctx, s.Driver)
	if err != nil {
		return err
	}
	defer c.close()
	if policy.cluster != nil {
		if err := m.store.saveDriver(s.Driver, policy.CSIDriverSpec); err != nil {
			return err
		}
	}
	restage := staging.confirmed && !republish && !m.isStillStaged(ctx, staging.record.Path)
	in, err := m.fetch(ctx, s, policy, c.stages() && (!staging.confirmed || restage))
	if err != nil {
		return err
	}
	if err := m.stageAndPublish(ctx, c, p, s, in, intent, restage); err != nil {
		return err
	}
	if err := m.finish(ctx, c, p, s, s.takesFSGroup(c, policy.CSIDriverSpec)); err != nil {
		return err
	}
	if !republish {
		if err := m.expand(ctx, c, p, s, policy); err != nil {
			return fmt.Errorf("MountVolume.Setup failed while expanding volume for volume %q : %w", s.name, err)
		}
	}
	m.locked(func() {
		p.ready = p.wanted.Err() == nil
		m.keepPublished(p, r)
	})
	return nil
}

// use counts the pod among the volume's users, which keeps that staged and in use.
func (m *Manager) use(ctx context.Context, intent record) (*publication, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// Unmount may have come and gone, if the caller no longer waits.
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if p := m.pods[intent.Pod][intent.Path]; p != nil && p.volume.id != intent.volume() {
		return nil, fmt.Errorf("the pod has another CSI volume named %q: an inline volume needs a name that none of its PersistentVolumes has", intent.Name)
	}
	if v := m.volumes[intent.volume()]; intent.Attach && (v == nil || !v.attach) {
		defer m.host.Observer.NodeChanged()
	}
	return m.addPublication(intent), nil
}

func (m *Manager) stageAndPublish(ctx context.Context, c *client, p *publication, s source, in clusterInputs, intent record, restage bool) error {
	v := p.volume
	if err := m.acquire(ctx, v.busy); err != nil {
		return err
	}
	defer v.busy.unlock()
	if err := m.mayMount(ctx, p, s); err != nil {
		return err
	}
	var stagingPath string
	if s.isPersistent() && c.stages() {
		// An agent asks once in any case, as it cannot know whether a reboot came before it.
		if !v.staging.confirmed || restage {
			if err := m.stage(c, v, s, in, intent.Attach); err != nil {
				return fmt.Errorf("MountVolume.MountDevice failed for volume %q : %w", s.name, err)
			}
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		stagingPath = v.staging.record.Path
	}
	return m.attempt(&p.target, intent, func() error {
		return call(m, c.NodePublishVolume, &spec.NodePublishVolumeRequest{
			VolumeId: s.Handle, StagingTargetPath: stagingPath, TargetPath: p.path, VolumeCapability: s.capability(c), Readonly: s.readOnly,
			PublishContext: in.publishContext, VolumeContext: in.volumeContext, Secrets: in.publishSecrets,
		}, in.withheld...)
	})
}

func (m *Manager) mayMount(ctx context.Context, p *publication, s source) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	isOtherPods := func(other *publication) bool { return other.pod != p.pod && other.target.record != nil }
	switch {
	case p.wanted.Err() != nil:
		return errReleased
	case slices.Contains(s.accessModes, v1.ReadWriteOncePod) && slices.ContainsFunc(slices.Collect(maps.Keys(p.volume.users)), isOtherPods):
		return errors.New("volume uses the ReadWriteOncePod access mode and is already in use by another pod")
	default:
		return ctx.Err()
	}
}

func (m *Manager) stage(c *client, v *volume, s source, in clusterInputs, attach bool) error {
	intent := record{Driver: s.Driver, Handle: s.Handle, Node: m.host.NodeName, Path: m.store.stagingPath(s), Attach: attach}
	if earlier := v.staging.record; earlier != nil {
		// The kubelet's folder may have been another.
		intent.Path = earlier.Path
	}
	return m.attempt(&v.staging, intent, func() error {
		return call(m, c.NodeStageVolume, &spec.NodeStageVolumeRequest{
			VolumeId: s.Handle, StagingTargetPath: intent.Path, VolumeCapability: s.capability(c),
			PublishContext: in.publishContext, VolumeContext: s.attributes, Secrets: in.stageSecrets,
		}, in.withheld...)
	})
}

// attempt records the intent, and then has the driver mount. The record stays unless this
// was the first try and has failed for certain: a driver need not be able to undo what it has refused.
func (m *Manager) attempt(point *mountPoint, intent record, mount func() error) (err error) {
	first, saved := point.record == nil, point.confirmed && *point.record == intent
	m.locked(func() { point.record = &intent })
	if !saved {
		err = m.store.save(intent)
	}
	if err == nil {
		m.locked(func() { m.unreadable.Delete(intent.name()) })
		err = mount()
	}
	switch {
	case err == nil:
		m.locked(func() { point.confirmed = true })
	case first && isFinal(err) && m.store.remove(intent) == nil:
		m.locked(func() { *point = mountPoint{} })
	}
	return err
}

// finish makes sure that the volume has arrived, and applies fsGroup.
func (m *Manager) finish(ctx context.Context, c *client, p *publication, s source, fsGroup bool) error {
	return m.opts.Calls.Run(ctx, p.path, mount.VolumeTimeout, func(ctx context.Context, progress func()) error {
		if err := m.checkArrived(ctx, c, s.Driver, p.path); err != nil || !fsGroup {
			return err
		}
		return m.opts.ApplyFSGroup(ctx, s.pod, s.name, p.path, progress)
	})
}
