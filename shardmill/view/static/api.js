// Requests. Their addresses are relative, so each carries the link's secret.
export const data = JSON.parse(document.getElementById("data").textContent);

export const url = (name, parameters = {}) => `${name}?${new URLSearchParams(parameters)}`;

export async function request(name, parameters, options) {
  const response = await fetch(url(name, parameters), options).catch(() => {
    throw new Error("shardmill view has stopped. Start it again, and open its new link.");
  });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export const get = async (name, parameters) => (await request(name, parameters)).json();

export const post = async (name, parameters, body) => (await request(name, parameters, { method: "POST", body })).json();
