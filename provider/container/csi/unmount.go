//go:build linux

package csi

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
)

// Unmount unpublishes a pod's volumes, of which nothing else may be mounted any more. As under
// the kubelet, the pod does not wait for them to be unstaged.
func (m *Manager) Unmount(ctx context.Context, uid types.UID) error {
	all := m.letGo(uid, func(*publication) bool { return true })
	if err := m.each(ctx, all, m.unpublish); err != nil {
		return err
	}
	return m.dropUnreadable(uid)
}

// Suspend unpublishes and unstages a stopped pod's persistent volumes, as the host shuts down. Their data
// is then written while the driver and the network are there. An inline volume stays, as its data would go.
func (m *Manager) Suspend(ctx context.Context, uid types.UID) error {
	persistent := m.letGo(uid, func(p *publication) bool {
		return p.target.record == nil || p.target.record.Mode == storagev1.VolumeLifecyclePersistent
	})
	return m.each(ctx, persistent, func(p *publication) error {
		if err := m.unpublish(p); err != nil {
			return err
		}
		return m.unstage(p.volume)
	})
}

// letGo ends all other work on the chosen publications of a pod, and returns them.
func (m *Manager) letGo(uid types.UID, chosen func(*publication) bool) (released []*publication) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.pods[uid] {
		if chosen(p) {
			p.release()
			p.ready = false
			released = append(released, p)
		}
	}
	return released
}

// each works on publications side by side, so that one driver does not wait for another.
func (m *Manager) each(ctx context.Context, all []*publication, work func(*publication) error) error {
	errs := make([]error, len(all))
	var group sync.WaitGroup
	for i, p := range all {
		group.Go(func() { errs[i] = m.detached(ctx, func() error { return work(p) }) })
	}
	group.Wait()
	return errors.Join(errs...)
}

func (m *Manager) unpublish(p *publication) error {
	if err := m.undoTarget(p); err != nil {
		return fmt.Errorf("UnmountVolume.TearDown failed for volume %q : %w", p.volume.id.UniqueName(), err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if v := p.volume; v.users.Has(p) {
		v.users.Delete(p)
		if delete(m.pods[p.pod], p.path); len(m.pods[p.pod]) == 0 {
			delete(m.pods, p.pod)
		}
		m.retire(v)
	}
	return nil
}

func (m *Manager) undoTarget(p *publication) error {
	if err := m.acquire(m.lifetime, p.busy); err != nil {
		return err
	}
	defer p.busy.unlock()
	// A pod that never got the volume need not wait for the calls of others.
	if p.target.record == nil {
		return nil
	}
	if err := m.acquire(m.lifetime, p.volume.busy); err != nil {
		return err
	}
	defer p.volume.busy.unlock()
	return m.undo(&p.target, func(c *client, r record) error {
		return call(m, c.NodeUnpublishVolume, &spec.NodeUnpublishVolumeRequest{VolumeId: r.Handle, TargetPath: r.Path})
	})
}

// undo has the driver unmount, and then drops the record. If the driver cannot, and the operator has given up on it, the node unmounts.
func (m *Manager) undo(point *mountPoint, unmount func(*client, record) error) error {
	if point.record == nil {
		return nil
	}
	r := *point.record
	c, err := m.connect(m.driverCalls, r.Driver)
	if err == nil {
		err = unmount(c, r)
		c.close()
	}
	// Nothing is left to undo of a volume that no longer exists, unless it is still mounted, which remove finds.
	if err == nil || status.Code(err) == codes.NotFound {
		err = m.store.remove(r)
	}
	if err != nil {
		if !m.store.isGivenUp(r) && !errors.Is(context.Cause(m.driverCalls), errAbandoned) {
			return fmt.Errorf("%w; to go on without the driver, delete %s on the node", err, r.dataFile())
		}
		m.host.Log.Warn("unmounting a CSI volume without its driver", "driver", r.Driver, "path", r.Path, "error", err)
		if err := m.store.detach(r); err != nil {
			return err
		}
	}
	m.locked(func() { *point = mountPoint{} })
	return nil
}

// retire gets rid of a volume if no pod uses it. The caller holds mu.
func (m *Manager) retire(v *volume) {
	switch {
	case len(v.users) > 0 || v.unstaging:
	case v.staging.record != nil:
		v.unstaging = true
		m.background(func() { m.unstageUntilDone(v) })
	default:
		delete(m.volumes, v.id)
		if v.attach {
			m.host.Observer.NodeChanged()
		}
	}
}

// unstageUntilDone also ends if a pod wants the volume again.
func (m *Manager) unstageUntilDone(v *volume) {
	delay := wait.Backoff{Duration: m.timing.firstRetry, Factor: 2, Cap: m.timing.lastRetry, Steps: math.MaxInt}
	var logged string
	for {
		var registered chan struct{}
		m.locked(func() { registered = m.registered })
		err := m.unstage(v)
		if err == nil {
			m.locked(func() {
				v.unstaging = false
				m.retire(v)
			})
			return
		}
		if err.Error() != logged && m.lifetime.Err() == nil {
			logged = err.Error()
			m.host.Log.Warn("cannot unstage a CSI volume; it stays in use, and is tried again", "volume", v.id.UniqueName(), "error", err)
		}
		select {
		case <-m.lifetime.Done():
			return
		case <-registered:
		case <-time.After(delay.Step()):
		}
	}
}

// unstage does nothing to a volume that a pod uses.
func (m *Manager) unstage(v *volume) error {
	if err := m.acquire(m.lifetime, v.busy); err != nil {
		return err
	}
	defer v.busy.unlock()
	var used, unsure bool
	m.locked(func() {
		used, unsure = len(v.users) > 0, len(m.unreadable) > 0
		// A pod that comes from now on must stage it again, even if the call fails.
		v.staging.confirmed = v.staging.confirmed && used
	})
	switch {
	case used:
		return nil
	case unsure:
		return errors.New("a pod whose record is damaged may be using it")
	}
	return m.undo(&v.staging, func(c *client, r record) error {
		if !c.stages() {
			return nil
		}
		return call(m, c.NodeUnstageVolume, &spec.NodeUnstageVolumeRequest{VolumeId: r.Handle, StagingTargetPath: r.Path})
	})
}

// dropUnreadable unmounts what a pod has left whose driver is not known.
func (m *Manager) dropUnreadable(uid types.UID) error {
	var names []recordName
	m.locked(func() { names = m.unreadable.UnsortedList() })
	for _, name := range names {
		if name.pod() != uid {
			continue
		}
		if err := m.store.detachUnreadable(name); err != nil {
			return err
		}
		m.locked(func() { m.unreadable.Delete(name) })
	}
	return nil
}
