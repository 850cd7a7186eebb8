//go:build linux

package csi

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// Request names one volume of a pod.
type Request struct {
	Pod    *v1.Pod
	Volume *v1.Volume
	// Bound is the volume of a claim, and nil for an inline volume.
	Bound  *v1.PersistentVolume
	Inputs provider.Inputs
}

// source is what inline and persistent volumes have in common.
type source struct {
	provider.CSIVolume
	pod  *v1.Pod
	mode storagev1.VolumeLifecycleMode
	// name is the PersistentVolume's, or that of an inline volume in its pod.
	name                       string
	readOnly                   bool
	fsType                     string
	mountOptions               []string
	accessModes                []v1.PersistentVolumeAccessMode
	attributes                 map[string]string
	stageSecret, publishSecret *v1.SecretReference
	// These are for expansion.
	claim        string
	capacity     resource.Quantity
	expandSecret *v1.SecretReference
}

func (r Request) source() (source, error) {
	s := source{pod: r.Pod}
	if inline := r.Volume.CSI; inline != nil {
		s.Driver = inline.Driver
		s.Handle = fmt.Sprintf("csi-%x", sha256.Sum256([]byte(string(r.Pod.UID)+r.Volume.Name)))
		s.mode, s.name = storagev1.VolumeLifecycleEphemeral, r.Volume.Name
		s.readOnly, s.fsType, s.attributes = ptr.Deref(inline.ReadOnly, false), ptr.Deref(inline.FSType, ""), inline.VolumeAttributes
		s.accessModes = []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
		if ref := inline.NodePublishSecretRef; ref != nil {
			s.publishSecret = &v1.SecretReference{Namespace: r.Pod.Namespace, Name: ref.Name}
		}
	} else {
		bound := r.Bound.Spec.CSI
		if bound == nil || bound.VolumeHandle == "" {
			return s, fmt.Errorf("PersistentVolume %q has no csi.volumeHandle", r.Bound.Name)
		}
		s.Driver, s.Handle = bound.Driver, bound.VolumeHandle
		s.mode, s.name = storagev1.VolumeLifecyclePersistent, r.Bound.Name
		s.readOnly, s.fsType, s.attributes = r.onlyReadsClaim(), bound.FSType, bound.VolumeAttributes
		s.accessModes, s.mountOptions = r.Bound.Spec.AccessModes, r.Bound.Spec.MountOptions
		s.stageSecret, s.publishSecret = bound.NodeStageSecretRef, bound.NodePublishSecretRef
		s.claim, s.capacity, s.expandSecret = claimName(r.Pod, r.Volume), *r.Bound.Spec.Capacity.Storage(), bound.NodeExpandSecretRef
	}
	if s.name == "." || s.name == ".." || filepath.Base(s.name) != s.name || filepath.IsAbs(s.name) {
		return s, fmt.Errorf("%q is not the name of a volume", s.name)
	}
	return s, checkDriverName(s.Driver)
}

// claimName is empty for a volume that has no claim.
func claimName(pod *v1.Pod, volume *v1.Volume) string {
	switch {
	case volume.PersistentVolumeClaim != nil:
		return volume.PersistentVolumeClaim.ClaimName
	case volume.Ephemeral != nil:
		return ephemeral.VolumeClaimName(pod, volume)
	default:
		return ""
	}
}

// onlyReadsClaim looks at each volume of the pod that has this claim, since they share one mount.
func (r Request) onlyReadsClaim() bool {
	claim := claimName(r.Pod, r.Volume)
	writes := func(volume v1.Volume) bool {
		return claimName(r.Pod, &volume) == claim && (volume.PersistentVolumeClaim == nil || !volume.PersistentVolumeClaim.ReadOnly)
	}
	return !writes(*r.Volume) && !slices.ContainsFunc(r.Pod.Spec.Volumes, writes)
}

func (s source) isPersistent() bool { return s.mode == storagev1.VolumeLifecyclePersistent }

func (s source) fsGroup() *int64 {
	return ptr.Deref(s.pod.Spec.SecurityContext, v1.PodSecurityContext{}).FSGroup
}

// checkMode takes a nil driver for one that has no CSIDriver.
func (s source) checkMode(driver *storagev1.CSIDriver) error {
	switch {
	case driver == nil && !s.isPersistent():
		return fmt.Errorf("volume mode %q not supported by driver %s (no CSIDriver object)", s.mode, s.Driver)
	case driver == nil, len(driver.Spec.VolumeLifecycleModes) == 0 && s.isPersistent(), slices.Contains(driver.Spec.VolumeLifecycleModes, s.mode):
		return nil
	default:
		return fmt.Errorf("volume mode %q not supported by driver %s (only supports %q)", s.mode, s.Driver, driver.Spec.VolumeLifecycleModes)
	}
}

func (s source) capability(c *client) *spec.VolumeCapability {
	volume := &spec.VolumeCapability_MountVolume{FsType: s.fsType, MountFlags: s.mountOptions}
	if group := s.fsGroup(); group != nil && c.capabilities.Has(spec.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP) {
		volume.VolumeMountGroup = strconv.FormatInt(*group, 10)
	}
	return &spec.VolumeCapability{
		AccessType: &spec.VolumeCapability_Mount{Mount: volume},
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: s.accessMode(c)},
	}
}

// accessMode translates the volume's first, as the kubelet does.
func (s source) accessMode(c *client) spec.VolumeCapability_AccessMode_Mode {
	switch mode := cmp.Or(s.accessModes...); {
	case mode == v1.ReadOnlyMany:
		return spec.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	case mode == v1.ReadWriteMany:
		return spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	case !c.capabilities.Has(spec.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER):
		return spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	case mode == v1.ReadWriteOncePod:
		return spec.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	default:
		return spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	}
}

// takesFSGroup reports whether the node is to change the owners of the volume's files.
func (s source) takesFSGroup(c *client, policy storagev1.CSIDriverSpec) bool {
	if s.fsGroup() == nil || s.readOnly || c.capabilities.Has(spec.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP) {
		return false
	}
	switch ptr.Deref(policy.FSGroupPolicy, "") {
	case storagev1.NoneFSGroupPolicy:
		return false
	case storagev1.FileFSGroupPolicy:
		return true
	default:
		return s.fsType != "" && (slices.Contains(s.accessModes, v1.ReadWriteOnce) || slices.Contains(s.accessModes, v1.ReadWriteOncePod))
	}
}

// volumeContext is that of a publication. What the node says of the pod outranks the attributes, which its author may have written.
func (s source) volumeContext(policy storagev1.CSIDriverSpec) map[string]string {
	attributes := map[string]string{}
	maps.Copy(attributes, s.attributes)
	if ptr.Deref(policy.PodInfoOnMount, false) {
		attributes["csi.storage.k8s.io/pod.name"] = s.pod.Name
		attributes["csi.storage.k8s.io/pod.namespace"] = s.pod.Namespace
		attributes["csi.storage.k8s.io/pod.uid"] = string(s.pod.UID)
		attributes["csi.storage.k8s.io/serviceAccount.name"] = s.pod.Spec.ServiceAccountName
		attributes["csi.storage.k8s.io/ephemeral"] = strconv.FormatBool(!s.isPersistent())
	}
	return attributes
}
