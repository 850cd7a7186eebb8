package storage

import (
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
)

const (
	// checkPeriod is how often a node with drivers reads its CSINode, which it may not watch.
	checkPeriod = time.Minute
	// minSyncInterval bounds the rate of requests while many pods wait for attachments.
	minSyncInterval = 100 * time.Millisecond
)

// CSIChanged is for node.Options.
func (c *Controller) CSIChanged(state node.CSIState) {
	c.state.Store(&state)
	c.wake.Notify()
}

// keepCSINode makes the CSINode even with no drivers, as the kubelet does, but then never looks at it again.
func (c *Controller) keepCSINode(ctx context.Context) {
	var due <-chan time.Time
	backoff, warned := kube.Backoff(minSyncInterval, checkPeriod), false
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.wake:
		case <-due:
		}
		state := c.state.Load()
		if state == nil {
			continue
		}
		err := c.syncCSINode(ctx, *state)
		switch hasDrivers := len(state.Drivers) > 0; {
		case err == nil:
			due, backoff, warned = nil, kube.Backoff(minSyncInterval, checkPeriod), false
			if hasDrivers {
				due = time.After(checkPeriod)
			}
		case apierrors.IsForbidden(err) && !hasDrivers:
			due = nil // Credentials need no rights for CSI while it is not used.
		default:
			due = time.After(backoff.Step())
			raced := apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
			if !warned && !raced && ctx.Err() == nil {
				c.opts.Log.Warn("cannot write the CSINode, which lists the node's CSI drivers; retrying", "error", err)
				warned = true
			}
		}
		kube.Sleep(ctx, minSyncInterval)
	}
}

func (c *Controller) syncCSINode(ctx context.Context, state node.CSIState) error {
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	client, name := c.opts.Client.StorageV1().CSINodes(), c.opts.NodeName
	create := func(drivers []storagev1.CSINodeDriver) error {
		owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: name, UID: state.NodeUID}
		_, err := client.Create(ctx, &storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{
				Name: name, OwnerReferences: []metav1.OwnerReference{owner},
				Annotations: map[string]string{v1.MigratedPluginsAnnotationKey: kube.MigratedPlugins},
			},
			Spec: storagev1.CSINodeSpec{Drivers: drivers},
		}, metav1.CreateOptions{})
		return err
	}

	object, err := client.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return create(wantedDrivers(state, nil))
	} else if err != nil {
		return err
	}
	wanted := wantedDrivers(state, object.Spec.Drivers)
	if !slices.ContainsFunc(object.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.UID == state.NodeUID }) {
		// It is an earlier Node's. The garbage collector may have decided to delete it, and would not heed a new owner.
		err := client.Delete(ctx, name, *metav1.NewPreconditionDeleteOptions(string(object.UID)))
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		return create(wanted)
	}

	// A driver's entry is immutable, so one that differs is first removed.
	unchanged := slices.DeleteFunc(slices.Clone(object.Spec.Drivers), func(listed storagev1.CSINodeDriver) bool {
		return !slices.ContainsFunc(wanted, func(driver storagev1.CSINodeDriver) bool { return equality.Semantic.DeepEqual(driver, listed) })
	})
	for _, drivers := range [][]storagev1.CSINodeDriver{unchanged, wanted} {
		if len(drivers) == len(object.Spec.Drivers) && object.Annotations[v1.MigratedPluginsAnnotationKey] == kube.MigratedPlugins {
			continue
		}
		metav1.SetMetaDataAnnotation(&object.ObjectMeta, v1.MigratedPluginsAnnotationKey, kube.MigratedPlugins)
		object.Spec.Drivers = drivers
		if object, err = client.Update(ctx, object, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	return nil
}

// wantedDrivers keeps of the listed drivers those that may yet register again.
func wantedDrivers(state node.CSIState, listed []storagev1.CSINodeDriver) []storagev1.CSINodeDriver {
	drivers := slices.DeleteFunc(slices.Clone(listed), func(driver storagev1.CSINodeDriver) bool { return !slices.Contains(state.Awaited, driver.Name) })
	for _, driver := range state.Drivers {
		entry := storagev1.CSINodeDriver{Name: driver.Name, NodeID: driver.NodeID, TopologyKeys: slices.Sorted(maps.Keys(driver.Topology))}
		if driver.MaxVolumes > 0 {
			entry.Allocatable = &storagev1.VolumeNodeResources{Count: new(int32(min(driver.MaxVolumes, math.MaxInt32)))}
		}
		drivers = append(drivers, entry)
	}
	slices.SortFunc(drivers, func(a, b storagev1.CSINodeDriver) int { return strings.Compare(a.Name, b.Name) })
	return drivers
}
