package httpapi

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/provider/cluster"
)

func reviewingWebhook() http.Handler {
	reviewer := admission.Reviewer{
		NodeNames: sets.New("here"), Provider: "cluster", Backend: &cluster.Settings{},
		Node: func(name string) *v1.Node {
			return &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{v1.LabelHostname: name}}}
		},
	}
	return newWebhook(WebhookOptions{Review: reviewer.Review})
}

func reviewOf(operation, group, kind, object string) string {
	return `{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","request":{"uid":"7","operation":"` + operation +
		`","kind":{"group":"` + group + `","version":"v1","kind":"` + kind + `"},"object":` + object + `}}`
}

func postReview(handler http.Handler, body io.Reader, length int) *httptest.ResponseRecorder {
	request, reply := httptest.NewRequest(http.MethodPost, "/reviews", body), httptest.NewRecorder()
	request.ContentLength = int64(length)
	handler.ServeHTTP(reply, request)
	return reply
}

func TestWebhookSaysWhatIsWrongWithARequest(t *testing.T) {
	const pod = `{"spec":{"nodeName":"here","hostPID":true}}`
	good, handler := reviewOf("CREATE", "", "Pod", pod), reviewingWebhook()
	for _, c := range []struct {
		body           string
		length, status int
		part           string
	}{
		{good, 0, 200, "spec.hostPID"},
		{good + strings.Repeat(" ", maxReviewBytes-len(good)), 0, 200, "spec.hostPID"},
		{"", maxReviewBytes + 1, 413, "at most 7340032 bytes"},
		{good, -1, 411, "declare its length"},
		{good, len(good) + 1, 400, "cannot read"},
		{reviewOf("CREATE", "", "Pod", `{"spec":{"containers":[`+strings.Repeat("{},", maxReviewCommas)+`{}]}}`), 0, 413, "commas"},
		{"kind: Pod", 0, 400, "no AdmissionReview in JSON"},
		{pod, 0, 400, "must be an AdmissionReview of admission.k8s.io/v1"},
		{`{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview"}`, 0, 400, "with a request"},
		{reviewOf("CREATE", "", "Secret", "{}"), 0, 400, "neither a pod nor a workload"},
		{reviewOf("CREATE", "", "Pod", `{"spec":7}`), 0, 400, "request.object: "},
		{reviewOf("UPDATE", "", "Pod", pod), 0, 400, "request.oldObject: "},
	} {
		if c.length == 0 {
			c.length = len(c.body)
		}
		if reply := postReview(handler, strings.NewReader(c.body), c.length); reply.Code != c.status || !strings.Contains(reply.Body.String(), c.part) {
			t.Errorf("%.200s: got %d %q, want %d with %q", c.body, reply.Code, reply.Body, c.status, c.part)
		}
	}
}

func TestWebhookHoldsOnlySoManyBodies(t *testing.T) {
	handler := reviewingWebhook()
	var slow sync.WaitGroup
	var bodies []*io.PipeWriter
	for range 2 {
		reader, writer := io.Pipe()
		bodies = append(bodies, writer)
		slow.Go(func() { postReview(handler, reader, maxReviewBytes) })
		if _, err := writer.Write([]byte("{")); err != nil {
			t.Fatal(err)
		}
	}
	small := reviewOf("CREATE", "", "Pod", "{}")
	expect := func(length, status int) {
		t.Helper()
		body := small + strings.Repeat(" ", length-len(small))
		if got := postReview(handler, strings.NewReader(body), length).Code; got != status {
			t.Errorf("%d bytes: got %d, want %d", length, got, status)
		}
	}
	expect(maxReviewBytes, http.StatusTooManyRequests)
	expect(len(small), http.StatusOK)
	for _, body := range bodies {
		_ = body.Close() // never fails
	}
	slow.Wait()
	expect(maxReviewBytes, http.StatusOK)
}

func FuzzReview(f *testing.F) {
	const template = `{"spec":{"nodeSelector":{"kubernetes.io/hostname":"here"},"volumes":[{"name":"a","nfs":{}}],` +
		`"containers":[{"env":[{"valueFrom":{}}],"resources":{"limits":{"cpu":"1e3"}}}]}}`
	f.Add(reviewOf("CREATE", "", "Pod", template))
	f.Add(reviewOf("UPDATE", "", "ReplicationController", `{"spec":{"template":`+template+`}},"oldObject":{}`))
	f.Add(reviewOf("CREATE", "apps", "StatefulSet", `{"spec":{"volumeClaimTemplates":[{}],"template":`+template+`}}`))
	f.Add(reviewOf("CREATE", "batch", "CronJob", `null`))
	handler := reviewingWebhook()
	f.Fuzz(func(t *testing.T, body string) {
		reply := postReview(handler, strings.NewReader(body), len(body))
		if reply.Code != http.StatusOK {
			if reply.Code/100 != 4 || reply.Body.Len() < 2 {
				t.Fatalf("got %d %q", reply.Code, reply.Body)
			}
			return
		}
		var asked, answered admissionv1.AdmissionReview
		if err := errors.Join(json.Unmarshal([]byte(body), &asked), json.Unmarshal(reply.Body.Bytes(), &answered)); err != nil {
			t.Fatal(err)
		}
		if response := answered.Response; response.UID != asked.Request.UID || !response.Allowed && response.Result.Message == "" {
			t.Fatalf("got %s", reply.Body)
		}
	})
}
