package httpapi

import (
	"net/http"
	"net/url"
	"strconv"
	"time"
)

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
