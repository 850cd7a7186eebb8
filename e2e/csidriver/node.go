//go:build linux

package csidriver

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type nodeService struct {
	csi.UnimplementedNodeServer
	driver *Driver
}

func (s nodeService) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	d := s.driver
	return &csi.NodeGetInfoResponse{NodeId: d.NodeID, MaxVolumesPerNode: d.MaxVolumes, AccessibleTopology: &csi.Topology{Segments: d.Topology}}, nil
}

func (s nodeService) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	response := &csi.NodeGetCapabilitiesResponse{}
	for kind, has := range map[csi.NodeServiceCapability_RPC_Type]bool{
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS:     true,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME:        true,
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME: !s.driver.NoStaging,
		csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP:   s.driver.MountGroup,
	} {
		if has {
			rpc := &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}}
			response.Capabilities = append(response.Capabilities, &csi.NodeServiceCapability{Type: rpc})
		}
	}
	return response, nil
}

func (s nodeService) NodeStageVolume(ctx context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	call := Call{
		Method: Stage, Volume: r.GetVolumeId(), StagingPath: r.GetStagingTargetPath(), Capability: r.GetVolumeCapability(),
		PublishContext: r.GetPublishContext(), VolumeContext: r.GetVolumeContext(), Secrets: r.GetSecrets(),
	}
	return &csi.NodeStageVolumeResponse{}, s.driver.handle(ctx, call, func() error { return bind(s.driver.Data(call.Volume), call.StagingPath) })
}

func (s nodeService) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	call := Call{
		Method: Publish, Volume: r.GetVolumeId(), StagingPath: r.GetStagingTargetPath(), TargetPath: r.GetTargetPath(),
		Capability: r.GetVolumeCapability(), ReadOnly: r.GetReadonly(),
		PublishContext: r.GetPublishContext(), VolumeContext: r.GetVolumeContext(), Secrets: r.GetSecrets(),
	}
	return &csi.NodePublishVolumeResponse{}, s.driver.handle(ctx, call, func() error { return s.publish(call) })
}

func (s nodeService) publish(call Call) error {
	if mounted(call.TargetPath) {
		return nil
	}
	err := os.MkdirAll(call.TargetPath, 0o750)
	switch {
	case err != nil:
	case call.inline():
		err = unix.Mount("tmpfs", call.TargetPath, "tmpfs", 0, "size=1m,mode=755")
	case s.driver.NoStaging:
		err = bind(s.driver.Data(call.Volume), call.TargetPath)
	default:
		err = bind(call.StagingPath, call.TargetPath)
	}
	if err == nil && call.ReadOnly {
		err = unix.Mount("", call.TargetPath, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
	}
	return err
}

func (s nodeService) NodeExpandVolume(ctx context.Context, r *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	call := Call{
		Method: Expand, Volume: r.GetVolumeId(), StagingPath: r.GetStagingTargetPath(), TargetPath: r.GetVolumePath(),
		Capability: r.GetVolumeCapability(), Size: r.GetCapacityRange().GetRequiredBytes(), Secrets: r.GetSecrets(),
	}
	// A folder has no size to change.
	return &csi.NodeExpandVolumeResponse{}, s.driver.handle(ctx, call, func() error { return nil })
}

func (s nodeService) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	call := Call{Method: Unpublish, Volume: r.GetVolumeId(), TargetPath: r.GetTargetPath()}
	return &csi.NodeUnpublishVolumeResponse{}, s.driver.handle(ctx, call, func() error {
		if err := unmount(call.TargetPath); err != nil {
			return err
		}
		if err := os.Remove(call.TargetPath); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}

func (s nodeService) NodeUnstageVolume(ctx context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	call := Call{Method: Unstage, Volume: r.GetVolumeId(), StagingPath: r.GetStagingTargetPath()}
	return &csi.NodeUnstageVolumeResponse{}, s.driver.handle(ctx, call, func() error { return unmount(call.StagingPath) })
}

func (nodeService) NodeGetVolumeStats(_ context.Context, r *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	var stat unix.Statfs_t
	if !mounted(r.GetVolumePath()) || unix.Statfs(r.GetVolumePath(), &stat) != nil {
		return nil, status.Errorf(codes.NotFound, "no volume is at %s", r.GetVolumePath())
	}
	bytes := func(blocks uint64) int64 { return int64(blocks * uint64(stat.Bsize)) }
	return &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{
		{Unit: csi.VolumeUsage_BYTES, Total: bytes(stat.Blocks), Available: bytes(stat.Bavail), Used: bytes(stat.Blocks - stat.Bfree)},
		{Unit: csi.VolumeUsage_INODES, Total: int64(stat.Files), Available: int64(stat.Ffree), Used: int64(stat.Files - stat.Ffree)},
	}}, nil
}

func bind(source, target string) error {
	if mounted(target) {
		return nil
	}
	if err := os.MkdirAll(source, 0o755); err != nil {
		return err
	}
	return unix.Mount(source, target, "", unix.MS_BIND, "")
}

func unmount(path string) error {
	if !mounted(path) {
		return nil
	}
	return unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
}
