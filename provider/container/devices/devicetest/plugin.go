// Package devicetest is a device plugin that runs inside a test.
package devicetest

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/vkubelet/vkubelet/provider/container/plugins"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

// Variable is where the default response lists the container's devices, joined by commas.
const Variable = "DEVICES"

// Plugin serves one resource. Set its fields before Start.
type Plugin struct {
	Resource string
	// Allocate, if set, replaces the default response.
	Allocate func(ctx context.Context, ids []string) ([]*pluginapi.ContainerAllocateResponse, error)
	// Prefer and PreStart, if set, turn on the calls of those names.
	Prefer   func(*pluginapi.ContainerPreferredAllocationRequest) []string
	PreStart func(ids []string) error

	server *grpc.Server
	socket string

	mu      sync.Mutex
	devices []*pluginapi.Device
	// changed is closed, and replaced, with each new list.
	changed chan struct{}
}

// Healthy returns devices with these IDs.
func Healthy(ids ...string) (devices []*pluginapi.Device) {
	for _, id := range ids {
		devices = append(devices, &pluginapi.Device{ID: id, Health: pluginapi.Healthy})
	}
	return devices
}

// Unhealthy is like Healthy.
func Unhealthy(ids ...string) []*pluginapi.Device {
	devices := Healthy(ids...)
	for _, device := range devices {
		device.Health = pluginapi.Unhealthy
	}
	return devices
}

// SetDevices sends a new list.
func (p *Plugin) SetDevices(lists ...[]*pluginapi.Device) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.changed != nil {
		close(p.changed)
	}
	p.devices, p.changed = slices.Concat(lists...), make(chan struct{})
}

// Start serves on the socket, in place of any earlier one. In plugins_registry, the node then finds the plugin by itself.
func (p *Plugin) Start(socket string) error {
	p.Stop()
	listener, err := unixsocket.Listen(filepath.Split(socket))
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	p.server, p.socket = server, socket
	pluginapi.RegisterDevicePluginServer(server, service{plugin: p})
	registerapi.RegisterRegistrationServer(server, registration{resource: p.Resource})
	go func() { _ = server.Serve(listener) }() // it ends with Stop
	return nil
}

// Register announces the plugin to the kubelet.sock beside its own socket, once that answers.
func (p *Plugin) Register(ctx context.Context) error {
	conn, err := plugins.Dial(filepath.Join(filepath.Dir(p.socket), "kubelet.sock"))
	if err != nil {
		return err
	}
	request := &pluginapi.RegisterRequest{Version: pluginapi.Version, Endpoint: filepath.Base(p.socket), ResourceName: p.Resource}
	_, err = pluginapi.NewRegistrationClient(conn).Register(ctx, request, grpc.WaitForReady(true))
	return errors.Join(err, conn.Close())
}

// Stop cuts the plugin's connections.
func (p *Plugin) Stop() {
	if p.server != nil {
		p.server.Stop()
	}
}

type registration struct {
	registerapi.UnimplementedRegistrationServer
	resource string
}

func (r registration) GetInfo(context.Context, *registerapi.InfoRequest) (*registerapi.PluginInfo, error) {
	return &registerapi.PluginInfo{Type: registerapi.DevicePlugin, Name: r.resource, SupportedVersions: []string{pluginapi.Version}}, nil
}

func (registration) NotifyRegistrationStatus(context.Context, *registerapi.RegistrationStatus) (*registerapi.RegistrationStatusResponse, error) {
	return &registerapi.RegistrationStatusResponse{}, nil
}

type service struct {
	pluginapi.UnimplementedDevicePluginServer
	plugin *Plugin
}

func (s service) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{PreStartRequired: s.plugin.PreStart != nil, GetPreferredAllocationAvailable: s.plugin.Prefer != nil}, nil
}

func (s service) ListAndWatch(_ *pluginapi.Empty, stream grpc.ServerStreamingServer[pluginapi.ListAndWatchResponse]) error {
	for {
		s.plugin.mu.Lock()
		devices, changed := s.plugin.devices, s.plugin.changed
		s.plugin.mu.Unlock()
		if err := stream.Send(&pluginapi.ListAndWatchResponse{Devices: devices}); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}

func (s service) GetPreferredAllocation(_ context.Context, request *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	return &pluginapi.PreferredAllocationResponse{
		ContainerResponses: []*pluginapi.ContainerPreferredAllocationResponse{{DeviceIDs: s.plugin.Prefer(request.ContainerRequests[0])}},
	}, nil
}

func (s service) Allocate(ctx context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	ids := request.ContainerRequests[0].DevicesIds
	if s.plugin.Allocate == nil {
		return &pluginapi.AllocateResponse{ContainerResponses: Response(ids)}, nil
	}
	responses, err := s.plugin.Allocate(ctx, ids)
	return &pluginapi.AllocateResponse{ContainerResponses: responses}, err
}

// Response is the default one, which sets Variable.
func Response(ids []string) []*pluginapi.ContainerAllocateResponse {
	return []*pluginapi.ContainerAllocateResponse{{Envs: map[string]string{Variable: strings.Join(slices.Sorted(slices.Values(ids)), ",")}}}
}

func (s service) PreStartContainer(_ context.Context, request *pluginapi.PreStartContainerRequest) (*pluginapi.PreStartContainerResponse, error) {
	return &pluginapi.PreStartContainerResponse{}, s.plugin.PreStart(request.DevicesIds)
}
