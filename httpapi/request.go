package httpapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/streaming/pkg/httpstream"
)

var errShuttingDown = errors.New("the node's agent is shutting down")

// refusal is an error with its HTTP status. Any other error is a 500.
type refusal struct {
	status  int
	message string
}

func (r *refusal) Error() string { return r.message }

func refusef(status int, format string, args ...any) error {
	return &refusal{status: status, message: fmt.Sprintf(format, args...)}
}

func unsupported(feature string) error {
	return refusef(http.StatusNotImplemented, "this node's provider does not support %s", feature)
}

func (k *kubelet) refuse(w http.ResponseWriter, r *http.Request, err error) {
	status := http.StatusInternalServerError
	if refused, ok := errors.AsType[*refusal](err); ok {
		status = refused.status
	} else if k.stopping.Err() != nil {
		status, err = http.StatusServiceUnavailable, errShuttingDown
	} else {
		k.logFailure(r, err)
	}
	if status == http.StatusBadRequest && httpstream.IsUpgradeRequest(r) {
		refuseUpgrade(w, err)
		return
	}
	// No newline follows, because the API server quotes the body in its own error.
	setPlainText(w)
	w.WriteHeader(status)
	_, _ = fmt.Fprint(w, err)
}

// refuseUpgrade answers with a Status. client-go's stream clients read the body as
// YAML, and would take a text with a colon in it for a Status with no message.
func refuseUpgrade(w http.ResponseWriter, err error) {
	status := apierrors.NewBadRequest(err.Error()).Status()
	status.Kind, status.APIVersion = "Status", "v1"
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusBadRequest)
	_ = json.NewEncoder(w).Encode(status) // fails only if the client is gone
}

// logFailure leaves out the query, which may hold a command.
func (k *kubelet) logFailure(r *http.Request, err error) {
	if r.Context().Err() == nil {
		k.Log.WarnContext(r.Context(), "kubelet API request failed", "path", r.URL.Path, "error", err)
	}
}

func setPlainText(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
}

func writeJSON[T any](w http.ResponseWriter, value *T) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body) // fails only if the client is gone
	return nil
}

// query reads a request's parameters, and keeps the first mistake in err.
type query struct {
	url.Values
	err error
}

func parseQuery(r *http.Request) *query {
	values, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		err = refusef(http.StatusBadRequest, "invalid query: %v", err)
	}
	return &query{Values: values, err: err}
}

func (q *query) reject(name, want string) {
	if q.err == nil {
		q.err = refusef(http.StatusBadRequest, "invalid parameter %s=%q: %s", name, q.Get(name), want)
	}
}

func (q *query) flag(name string) bool {
	if !q.Has(name) {
		return false
	}
	value, err := strconv.ParseBool(q.Get(name))
	if err != nil {
		q.reject(name, "must be true or false")
	}
	return value
}

// number is nil if the parameter is absent.
func (q *query) number(name string, least int64) *int64 {
	if !q.Has(name) {
		return nil
	}
	value, err := strconv.ParseInt(q.Get(name), 10, 64)
	if err != nil || value < least {
		q.reject(name, "must be a whole number of "+strconv.FormatInt(least, 10)+" or more")
	}
	return &value
}

func (q *query) time(name string) time.Time {
	if !q.Has(name) {
		return time.Time{}
	}
	value, err := time.Parse(time.RFC3339, q.Get(name))
	if err != nil {
		q.reject(name, "must be an RFC 3339 time")
	}
	return value
}
