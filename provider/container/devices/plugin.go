package devices

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

const (
	connectTimeout = 10 * time.Second
	callTimeout    = pluginapi.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
	// allocateTimeout is longer, as a plugin may reset a device. The kubelet waits for ever.
	allocateTimeout = 2 * time.Minute

	// maxResponse bounds what is kept for a container. gRPC's own 4 MiB bound a list of devices.
	maxResponse = 1 << 20
	// maxErrorText keeps a plugin's error fit for an event.
	maxErrorText = 1000
)

// plugin is a connection to a device plugin.
type plugin struct {
	resource v1.ResourceName
	conn     *grpc.ClientConn
	client   pluginapi.DevicePluginClient
	options  *pluginapi.DevicePluginOptions
	// devices is its latest list, or nil before the first. Manager.mu guards it.
	devices deviceList
}

func connect(ctx context.Context, name v1.ResourceName, socket string) (*plugin, error) {
	conn, err := plugins.Dial(socket)
	if err != nil {
		return nil, err
	}
	p := &plugin{resource: name, conn: conn, client: pluginapi.NewDevicePluginClient(conn)}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if p.options, err = p.client.GetDevicePluginOptions(ctx, &pluginapi.Empty{}, grpc.WaitForReady(true)); err != nil {
		return nil, errors.Join(p.failed("GetDevicePluginOptions", err), conn.Close())
	}
	return p, nil
}

func (p *plugin) failed(call string, err error) error {
	text := err.Error()
	return fmt.Errorf("%s of the device plugin for %s failed: %.*s", call, p.resource, maxErrorText, text)
}

// watch reports each list of devices, until the stream ends.
func (p *plugin) watch(ctx context.Context, listed func(deviceList)) error {
	stream, err := p.client.ListAndWatch(ctx, &pluginapi.Empty{})
	for err == nil {
		var response *pluginapi.ListAndWatchResponse
		if response, err = stream.Recv(); err == nil {
			listed(newDeviceList(response.Devices))
		}
	}
	return p.failed("ListAndWatch", err)
}

// prefer returns the plugin's advice, which may name any IDs.
func (p *plugin) prefer(ctx context.Context, available, mustInclude []string, size int) ([]string, error) {
	if !p.options.GetPreferredAllocationAvailable {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := p.client.GetPreferredAllocation(ctx, &pluginapi.PreferredAllocationRequest{
		ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{
			{AvailableDeviceIDs: available, MustIncludeDeviceIDs: mustInclude, AllocationSize: int32(size)},
		},
	})
	if err != nil {
		return nil, p.failed("GetPreferredAllocation", err)
	}
	if len(response.ContainerResponses) == 0 {
		return nil, nil
	}
	return response.ContainerResponses[0].DeviceIDs, nil
}

// allocate takes the first of several responses, as the kubelet does.
func (p *plugin) allocate(ctx context.Context, ids []string) (*pluginapi.ContainerAllocateResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, allocateTimeout)
	defer cancel()
	request := &pluginapi.AllocateRequest{ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: ids}}}
	response, err := p.client.Allocate(ctx, request, grpc.MaxCallRecvMsgSize(maxResponse))
	if err == nil {
		err = checkResponse(response)
	}
	if err != nil {
		return nil, p.failed("Allocate", err)
	}
	return response.ContainerResponses[0], nil
}

// checkResponse refuses what no container could start with, so that the plugin is asked again.
func checkResponse(all *pluginapi.AllocateResponse) error {
	if len(all.ContainerResponses) == 0 {
		return errors.New("it has no response for the container")
	}
	response := all.ContainerResponses[0]
	for name, value := range response.Envs {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return fmt.Errorf("the variable %q is not valid", name)
		}
	}
	for _, mount := range response.Mounts {
		if !path.IsAbs(mount.HostPath) || mount.ContainerPath == "" {
			return fmt.Errorf("the mount of %q at %q needs an absolute host path, and a container path", mount.HostPath, mount.ContainerPath)
		}
	}
	for _, node := range response.Devices {
		if !path.IsAbs(node.HostPath) || strings.Trim(node.Permissions, "rwm") != "" {
			return fmt.Errorf("the device %q with the permissions %q needs an absolute path, and some of r, w and m", node.HostPath, node.Permissions)
		}
	}
	return nil
}

func (p *plugin) preStart(ctx context.Context, ids []string) error {
	if !p.options.PreStartRequired {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if _, err := p.client.PreStartContainer(ctx, &pluginapi.PreStartContainerRequest{DevicesIds: ids}); err != nil {
		return p.failed("PreStartContainer", err)
	}
	return nil
}
