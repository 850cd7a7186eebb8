//go:build linux

package csi

import (
	"context"
	"errors"
	"fmt"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// expand grows the file system of a volume that has just been published, if the resizer has left that to the node.
func (m *Manager) expand(ctx context.Context, c *client, p *publication, s source, policy policy) error {
	if policy.cluster == nil || !s.isPersistent() || !c.capabilities.Has(spec.NodeServiceCapability_RPC_EXPAND_VOLUME) {
		return nil
	}
	// Of two pods that start at once, the second finds it done.
	if err := m.acquire(ctx, p.volume.busy); err != nil {
		return err
	}
	defer p.volume.busy.unlock()
	claim, err := policy.cluster.Claim(ctx, s.pod.Namespace, s.claim)
	if err != nil {
		return err
	}
	size, pending := pendingSize(claim, s.capacity)
	if !pending {
		return nil
	}
	if s.readOnly {
		m.reportExpansion(s, errors.New("requested read-only file system"))
		return nil
	}
	secrets, err := policy.secret(ctx, "NodeExpandSecretRef", s.expandSecret)
	if err != nil {
		return err
	}
	if resizeStatus(claim) == v1.PersistentVolumeClaimNodeResizePending {
		claim.Status.AllocatedResourceStatuses[v1.ResourceStorage] = v1.PersistentVolumeClaimNodeResizeInProgress
		if claim, err = policy.cluster.SetResizeStatus(ctx, claim); err != nil {
			return err
		}
	}

	request := &spec.NodeExpandVolumeRequest{
		VolumeId: s.Handle, VolumePath: p.path, CapacityRange: &spec.CapacityRange{RequiredBytes: size.Value()},
		VolumeCapability: s.capability(c), Secrets: secrets,
	}
	if staged := p.volume.staging.record; staged != nil {
		request.StagingTargetPath = staged.Path
	}
	failure := call(m, c.NodeExpandVolume, request, values(secrets)...)
	if failure == nil || status.Code(failure) == codes.FailedPrecondition {
		// With this code a driver says that it cannot expand a volume in use. The pod need not wait for that.
		m.reportExpansion(s, failure)
	}
	if noteOutcome(claim, size, failure) {
		_, err = policy.cluster.SetResizeStatus(ctx, claim)
	}
	if status.Code(failure) == codes.FailedPrecondition {
		return err
	}
	return errors.Join(failure, err)
}

func (m *Manager) reportExpansion(s source, failure error) {
	event := provider.Event{
		Pod: s.pod, Reason: "FileSystemResizeSuccessful",
		Message: fmt.Sprintf("MountVolume.NodeExpandVolume succeeded for volume %q %s", s.name, m.host.NodeName),
	}
	if failure != nil {
		event.Warning, event.Reason = true, "FileSystemResizeFailed"
		event.Message = fmt.Sprintf("MountVolume.NodeExpandVolume failed for volume %q %v", s.name, failure)
	}
	m.host.Observer.Event(event)
}

// resizeStatus is always empty under an older resizer, which cannot recover from a failed expansion.
func resizeStatus(claim *v1.PersistentVolumeClaim) v1.ClaimResourceStatus {
	return claim.Status.AllocatedResourceStatuses[v1.ResourceStorage]
}

// pendingSize returns the size that the file system is to have, if it is the node's turn.
func pendingSize(claim *v1.PersistentVolumeClaim, capacity resource.Quantity) (size resource.Quantity, pending bool) {
	state := resizeStatus(claim)
	if state == "" && claim.Status.AllocatedResources == nil {
		return capacity, claim.Status.Capacity.Storage().Cmp(capacity) < 0
	}
	return *claim.Status.AllocatedResources.Storage(), state == v1.PersistentVolumeClaimNodeResizePending || state == v1.PersistentVolumeClaimNodeResizeInProgress
}

// noteOutcome puts the driver's answer in the claim's status, and reports whether there is anything to write.
func noteOutcome(claim *v1.PersistentVolumeClaim, size resource.Quantity, failure error) bool {
	drop := func(kinds ...v1.PersistentVolumeClaimConditionType) {
		claim.Status.Conditions = slices.DeleteFunc(claim.Status.Conditions, func(c v1.PersistentVolumeClaimCondition) bool { return slices.Contains(kinds, c.Type) })
	}
	if failure == nil {
		claim.Status.Capacity = v1.ResourceList{v1.ResourceStorage: size}
		delete(claim.Status.AllocatedResourceStatuses, v1.ResourceStorage)
		drop(v1.PersistentVolumeClaimFileSystemResizePending, v1.PersistentVolumeClaimResizing,
			v1.PersistentVolumeClaimControllerResizeError, v1.PersistentVolumeClaimNodeResizeError)
		return true
	}
	if resizeStatus(claim) == "" || !isFinal(failure) {
		return false
	}
	drop(v1.PersistentVolumeClaimNodeResizeError)
	claim.Status.Conditions = append(claim.Status.Conditions, v1.PersistentVolumeClaimCondition{
		Type: v1.PersistentVolumeClaimNodeResizeError, Status: v1.ConditionTrue, LastTransitionTime: metav1.Now(),
		Message: "failed to expand pvc with " + failure.Error(),
	})
	// This hands the claim back to the resizer, which also must act if the user has since asked for another size.
	if slices.Contains([]codes.Code{codes.InvalidArgument, codes.OutOfRange, codes.NotFound}, status.Code(failure)) || !claim.Spec.Resources.Requests.Storage().Equal(size) {
		claim.Status.AllocatedResourceStatuses[v1.ResourceStorage] = v1.PersistentVolumeClaimNodeResizeInfeasible
	}
	return true
}
