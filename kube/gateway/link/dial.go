package link

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/tunnel"
	"github.com/vkubelet/vkubelet/provider/tunnel/portforward"
)

const (
	// connectTimeout is for the connection and its handshake.
	connectTimeout = 8 * time.Second
	// firstSYNTimeout is the part of that after which a direct connection is begun afresh.
	firstSYNTimeout = 2 * time.Second
	// welcomeTimeout is longer, as the gateway may first have to write the node's port to its Service.
	welcomeTimeout = 30 * time.Second
)

// Settings say how to find the gateway.
type Settings struct {
	Namespace string
	// Address is the host and port of a direct way, or empty to go through the API server.
	Address string
}

func (s Settings) checkPods() provider.Fix {
	return provider.Fix("see whether it runs, with `kubectl -n " + s.Namespace + " get pods`")
}

// Service returns the gateway's, or nil if there is none. It lists, as an agent needs no right to get one.
func (s Settings) Service(ctx context.Context, client *kube.Client) (*v1.Service, error) {
	list, err := client.Heartbeat.CoreV1().Services(s.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + gateway.Name})
	if err != nil || len(list.Items) == 0 {
		return nil, err
	}
	return &list.Items[0], nil
}

// Probe asks the gateway how a Node's link stands, by the way that the link takes, and disturbs no link.
// It also returns the Record with an error, if it has read one. An error may wrap a provider.Fix.
func Probe(ctx context.Context, client *kube.Client, settings Settings, node string) (gateway.Record, gateway.Welcome, error) {
	service, err := settings.Service(ctx, client)
	if err != nil {
		return gateway.Record{}, gateway.Welcome{}, err
	}
	record, err := settings.recordOf(service)
	if err != nil {
		return record, gateway.Welcome{}, err
	}
	key, err := gateway.NewKey()
	if err != nil {
		return record, gateway.Welcome{}, err
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	_, welcome, err := dialer{settings, client, key}.dial(ctx, record, gateway.Hello{Node: node, Probe: true})
	return record, welcome, err
}

// dialer makes connections to the gateway.
type dialer struct {
	settings Settings
	client   *kube.Client
	key      *gateway.Key
}

var errSilent = errors.New("no answer in time")

// dial returns a connection that the gateway has welcomed. Only the end of ctx frees all that it holds.
func (d dialer) dial(ctx context.Context, record gateway.Record, hello gateway.Hello) (_ net.Conn, _ gateway.Welcome, err error) {
	// A port-forward has no deadlines, so a timer closes the connection.
	ctx, hangUp := context.WithCancelCause(ctx)
	timeout := time.AfterFunc(connectTimeout, func() { hangUp(errSilent) })
	defer func() {
		timeout.Stop()
		if err != nil {
			hangUp(err)
			err = d.explain(context.Cause(ctx), record)
		}
	}()
	raw, err := d.connect(ctx, record)
	if err != nil {
		return nil, gateway.Welcome{}, err
	}
	context.AfterFunc(ctx, func() { _ = raw.Close() })

	config := d.key.ClientConfig(record.Key)
	// A proxy that passes TLS through may choose its backend by this name.
	config.ServerName, _, _ = net.SplitHostPort(d.settings.Address)
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, gateway.Welcome{}, err
	}
	timeout.Reset(welcomeTimeout)
	if err := tunnel.Send(conn, hello); err != nil {
		return nil, gateway.Welcome{}, err
	}
	welcome, err := tunnel.ReceiveAnswer[gateway.Welcome](conn)
	return conn, welcome, err
}

func (d dialer) connect(ctx context.Context, record gateway.Record) (net.Conn, error) {
	if d.settings.Address != "" {
		// A proxy on the way may still lead to the last gateway's address, and would keep that connection there.
		conn, err := (&net.Dialer{Timeout: firstSYNTimeout}).DialContext(ctx, "tcp", d.settings.Address)
		if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
			return new(net.Dialer).DialContext(ctx, "tcp", d.settings.Address)
		}
		return conn, err
	}
	config, err := d.client.Credentials.CurrentConfig()
	if err != nil {
		return nil, err
	}
	request := d.client.CoreV1().RESTClient().Post().Namespace(d.settings.Namespace).Resource("pods").Name(record.Pod).SubResource("portforward")
	if err := request.Error(); err != nil {
		return nil, err
	}
	return portforward.Dial(ctx, config, request.URL(), record.LinkPort)
}

// explain adds the way that was tried, and the remedy.
func (d dialer) explain(err error, record gateway.Record) error {
	if _, refused := errors.AsType[*tunnel.Refusal](err); refused {
		return fmt.Errorf("the gateway refuses the link: %w", err)
	}
	way, fix := "through the API server, at its pod "+record.Pod, d.settings.checkPods()
	switch {
	case d.settings.Address != "":
		way = "at " + d.settings.Address
		fix += ", and that VKUBELET_GATEWAY_URL leads to its link port with TLS passed through"
	case strings.Contains(err.Error(), " is forbidden: "): // client-go keeps only the text of a refused upgrade
		fix = provider.Fix("the agent's account needs get and create on pods/portforward in the namespace " + d.settings.Namespace +
			", which deploy/kubernetes/gateway.yaml gives to nodes")
	}
	return fmt.Errorf("cannot reach the gateway %s: %w: %w", way, err, fix)
}
