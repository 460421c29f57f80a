// Prefect's UI asks for a run's log only while it sees the run as Running. So it misses the last lines of
// every run, and all of a short one. It does ask again when its tab is shown, which this imitates.
(() => {
  const plainFetch = window.fetch;
  const states = new Map();
  window.fetch = async (...request) => {
    const response = await plainFetch(...request);
    if (response.status === 200 && /\/flow_runs\/[0-9a-f-]{36}$/.test(response.url)) {
      const { id, state_id: state } = await response.clone().json();
      // Tasks and logs are sent in the background, and may arrive after the state.
      for (const delay of states.get(id) === state ? [] : [0, 4000]) {
        setTimeout(() => window.dispatchEvent(new Event("visibilitychange")), delay);
      }
      states.set(id, state);
    }
    return response;
  };
})();
