package httpapi_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/provider"
)

type bareProvider struct{ provider.Provider }

func TestEveryRouteNeedsItsPermission(t *testing.T) {
	n := startNode(t, bareProvider{})
	for _, route := range []struct {
		method, path, allowed string
		status                int
	}{
		{"GET", "/pods", "get:pods get:proxy", 200},
		{"GET", "/runningpods", "get:pods get:proxy", 200},
		{"GET", "/runningpods/", "get:pods get:proxy", 200},
		{"GET", "/healthz", "get:healthz get:proxy", 200},
		{"GET", "/configz", "get:configz get:proxy", 200},
		{"POST", "/pods", "create:proxy", 405},
		{"GET", "/stats/summary", "get:stats", 501},
		{"GET", "/metrics", "get:metrics", 200},
		{"GET", "/metrics/probes", "get:metrics", 200},
		{"GET", "/metrics/slis", "get:metrics", 200},
		{"GET", "/metrics/resource", "get:metrics", 501},
		{"GET", "/containerLogs/default/web/app", "get:proxy", 501},
		{"GET", "/exec/default/web/app", "create:proxy", 501},
		{"POST", "/exec/default/web/uid-1/app", "create:proxy", 501},
		{"GET", "/attach/default/web/uid-1/app", "create:proxy", 501},
		{"POST", "/attach/default/web/app", "create:proxy", 501},
		{"GET", "/portForward/default/web", "create:proxy", 501},
		{"POST", "/portForward/default/web/uid-1", "create:proxy", 501},
		{"GET", "/logs/", "get:log", 404},
		{"GET", "/metrics/cadvisor", "get:metrics", 200},
		{"GET", "/other", "get:proxy", 404},
	} {
		n.expect("", route.method, route.path, 401, "Unauthorized")
		n.expect("unlucky", route.method, route.path, 500, "Authorization error")
		for token := range strings.FieldsSeq("get:pods get:healthz get:configz get:stats get:metrics get:log get:proxy create:proxy") {
			if strings.Contains(route.allowed, token) {
				n.expect(token, route.method, route.path, route.status, "")
			} else {
				n.expect(token, route.method, route.path, 403, "Forbidden (user="+token)
			}
		}
	}
	n.get("/exec/default/web/app", 501, "does not support exec")
}

func TestClientCertificateReachesTheAuthenticator(t *testing.T) {
	n := startNode(t, bareProvider{})
	cert, err := httpapi.SelfSigned(t.TempDir(), "admin", nil)
	must(t, err)
	n.client.Transport.(*http.Transport).TLSClientConfig.Certificates = []tls.Certificate{*cert}
	var list v1.PodList
	must(t, json.Unmarshal([]byte(n.expect("", "GET", "/pods", 200, "")), &list))
	if list.Kind != "PodList" || len(list.Items) != 1 || list.Items[0].UID != "uid-1" {
		t.Errorf("got %+v", list)
	}
}

func TestBadRequestsNameTheirFault(t *testing.T) {
	n := startNode(t, backend{})
	const logs = "/containerLogs/default/web/app?"
	for path, text := range map[string]string{
		logs + "follow=maybe":        "follow",
		logs + "previous=2":          "previous",
		logs + "timestamps=":         "timestamps",
		logs + "tailLines=-1":        "tailLines",
		logs + "limitBytes=0":        "limitBytes",
		logs + "sinceSeconds=x":      "sinceSeconds",
		logs + "sinceTime=yesterday": "sinceTime",
		logs + "stream=both":         "stream",
		logs + "follow=%zz":          "invalid query",
		logs + "sinceSeconds=1&sinceTime=2026-01-02T15:04:05Z": "cannot be given with sinceTime",
		"/exec/default/web/app?output=1":                       "command",
		"/exec/default/web/app?command=ls":                     "input, output and error",
		"/exec/default/web/app?command=ls&output=1":            "Upgrade request required",
		"/attach/default/web/app?output=1&tty=yes":             "tty",
		"/stats/summary?only_cpu_and_memory=si":                "only_cpu_and_memory",
	} {
		n.get(path, 400, text)
	}
	for path, text := range map[string]string{
		"/containerLogs/other/web/app":                    `pod "web" does not exist`,
		"/containerLogs/default/web/db":                   `container "db" not found in pod "web"`,
		"/exec/default/web/uid-0/app?command=ls&output=1": `UID "uid-0"`,
		"/attach/default/web/db?output=1":                 `container "db"`,
		"/portForward/default/web/uid-0":                  `UID "uid-0"`,
	} {
		n.get(path, 404, text)
	}
}

func TestShutdownOutlastsNoStalledClient(t *testing.T) {
	ended := make(chan error, 1)
	n := startNode(t, backend{logs: func(_ context.Context, _ provider.ContainerRef, _ provider.LogOptions, w io.Writer) error {
		for {
			if _, err := w.Write(make([]byte, 1<<20)); err != nil {
				ended <- err
				return err
			}
		}
	}})
	response := n.open("admin", "GET", "/containerLogs/default/web/app")
	defer func() { _ = response.Body.Close() }()
	n.stop()
	_ = await(t, ended)
}
